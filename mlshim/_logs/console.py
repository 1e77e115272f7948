"""Readable lines, for a laptop."""

from __future__ import annotations

import logging
import sys
from typing import Any

from mlshim._core import handlers

FORMAT = logging.Formatter("%(asctime)s %(levelname)-7s %(name)s: %(message)s", "%H:%M:%S")


class ConsoleHandler(logging.StreamHandler):
    """Writes to whatever `sys.stderr` is at the time, unless the trainer has a console of its own for the record."""

    def __init__(self) -> None:
        logging.Handler.__init__(self)
        self.setFormatter(FORMAT)

    @property
    def stream(self) -> Any:
        return sys.stderr

    def filter(self, record: logging.LogRecord) -> Any:
        others = (handler for handler in handlers.on_way(record.name) if handler is not self)
        return not any(map(handlers.is_console, others)) and super().filter(record)
