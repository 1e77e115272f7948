"""Keeps what the HTTP and sign-in libraries log about mlshim's own requests from every handler.

At DEBUG they log each address, and an upload's address is a credential. A log kept in a bucket would also grow with
each of its own uploads. Their lines about the trainer's own requests are left alone.
"""

from __future__ import annotations

import logging
import sys
from types import FrameType

LIBRARIES = ("google", "urllib3", "requests", "charset_normalizer")
# It is imported, and speaks, in the middle of the search for credentials.
_LATE = "google.auth.compute_engine._metadata"
# Each of our requests passes through one of these modules, and neither calls the trainer's code.
_REQUESTERS = ("mlshim._core.credentials", "mlshim._storage.connection")


def silence() -> None:
    """Call this once the libraries are imported: a logger's filter does not cover the loggers below it."""
    logging.getLogger(_LATE)
    for name, logger in logging.root.manager.loggerDict.copy().items():
        if name.partition(".")[0] in LIBRARIES and isinstance(logger, logging.Logger):
            logger.addFilter(_is_not_ours)


def _is_not_ours(record: logging.LogRecord) -> bool:
    # The stack, not a flag set around each request: this way a request costs nothing unless it is logged.
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_globals.get("__name__") in _REQUESTERS:
            return False
        frame = frame.f_back
    return True
