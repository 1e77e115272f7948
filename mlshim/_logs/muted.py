"""Gives the parent of `mlshim run` the lines that were kept off the console, since a report needs the last output."""

from __future__ import annotations

import contextlib
import logging
import os

from mlshim._core import identity, parent_link
from mlshim._logs.handler import EntryHandler, StackdriverHandler

_LONGEST = 16 * 1024


def tell(outlet: EntryHandler, text: str) -> None:
    """Never raises."""
    if link := _listener(outlet):
        _write(link, text)


def tell_record(outlet: EntryHandler, handler: logging.Handler, record: logging.LogRecord) -> None:
    with contextlib.suppress(Exception):  # Its entry says what is wrong with it.
        if link := _listener(outlet):
            _write(link, handler.format(record))


def _listener(outlet: EntryHandler) -> parent_link.ParentLink | None:
    """Any other outlet has printed the record."""
    return parent_link.to_run() if isinstance(outlet, StackdriverHandler) else None


def _write(link: parent_link.ParentLink, text: str) -> None:
    with contextlib.suppress(OSError):
        rank = identity.global_rank()
        mark = "" if rank is None else f"[rank{rank}]: "  # As PyTorch marks a traceback.
        data = "".join(f"{mark}{line}\n" for line in text[-_LONGEST:].splitlines()).encode(errors="backslashreplace")
        # Opened each time: a trainer may close descriptors that it does not know, and the parent may have gone.
        pipe = os.open(link.muted, os.O_WRONLY | os.O_NONBLOCK)
        try:
            os.set_blocking(pipe, True)
            os.write(pipe, data)
        finally:
            os.close(pipe)
