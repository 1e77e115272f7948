"""Reads the trainer's logging configuration: which handlers a record meets, and which of them a person sees."""

from __future__ import annotations

import logging
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any


class Stored(logging.Handler):
    """A handler of mlshim's, whose records end in the job's log."""

    def handle(self, record: logging.LogRecord) -> bool:
        # Without the handler's lock: logging.shutdown holds it through a flush, which waits for a thread that logs.
        passed = self.filter(record)
        if passed:
            self.emit(passed if isinstance(passed, logging.LogRecord) else record)
        return bool(passed)


def loggers_on_way(name: str | None) -> Iterator[logging.Logger]:
    logger: Any = logging.root.manager.loggerDict.get(name or "")
    if not isinstance(logger, logging.Logger):
        logger = logging.root
    while logger is not None:
        yield logger
        logger = logger.parent if logger.propagate else None


def on_way(name: str | None) -> list[logging.Handler]:
    """The handlers that a logger's records are offered to, with those behind a queue or a buffer."""
    found: list[logging.Handler] = []
    for logger in loggers_on_way(name):
        for handler in logger.handlers:
            found.append(handler)
            if not isinstance(handler, Stored | logging.StreamHandler):
                found += _behind(handler)
    return found


def passes_on(handler: logging.Handler) -> bool:
    """Whether it only hands records to other handlers."""
    kinds = sys.modules.get("logging.handlers")
    return isinstance(handler, (getattr(kinds, "QueueHandler", ()), getattr(kinds, "MemoryHandler", ())))


def _behind(handler: Any) -> Sequence[logging.Handler]:
    if not passes_on(handler):
        return ()
    if hasattr(handler, "target"):
        return [handler.target] if handler.target else ()
    # A queue does not know who listens to it, but the listener's thread does.
    for thread in threading.enumerate():
        listener = getattr(getattr(thread, "_target", None), "__self__", None)
        if getattr(listener, "queue", None) is handler.queue:
            return getattr(listener, "handlers", ())
    return ()


def is_console(handler: logging.Handler) -> bool:
    inner: Any = getattr(handler, "python_handler", handler)  # absl wraps its stream handler.
    if isinstance(inner, logging.StreamHandler):
        stream = getattr(inner, "stream", None)
    else:
        stream = getattr(getattr(inner, "console", None), "file", None)  # rich's.
    if stream is None:
        return False
    return stream is sys.stderr or stream is sys.stdout or stream is sys.__stderr__ or stream is sys.__stdout__


def shows(record: logging.LogRecord) -> bool:
    """Whether it is sure to reach the console or the job's log. A file goes with the machine, and a queue may stall."""
    handlers = [handler for logger in loggers_on_way(record.name) for handler in logger.handlers]
    for handler in handlers or filter(None, [logging.lastResort]):
        if record.levelno >= handler.level and (isinstance(handler, Stored) or is_console(handler)):
            if handler.filter(record):
                return True
    return False


def configuration_lock() -> Any:
    """The lock under which logging changes its loggers and handlers."""
    return logging._lock  # type: ignore[attr-defined]


def is_configuring() -> bool:
    """Whether this thread holds that lock."""
    return configuration_lock()._is_owned()
