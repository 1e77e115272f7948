"""Tells the records that delivery itself causes from the trainer's. Delivering those too would never end."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Iterator

from mlshim._core import lifecycle, request_logs

_delivering: set[int] = set()
lifecycle.after_fork(_delivering.clear)


@contextlib.contextmanager
def delivering() -> Iterator[None]:
    """Whatever this thread logs meanwhile is caused by delivery."""
    thread = threading.get_ident()
    outermost = thread not in _delivering
    _delivering.add(thread)
    try:
        yield
    finally:
        if outermost:
            _delivering.discard(thread)


def is_echo(record: logging.LogRecord) -> bool:
    if (record.thread or threading.get_ident()) in _delivering:
        return True
    # Delivery hands some work to other threads, and a queue can bring a record here late.
    return (record.threadName or "").startswith("mlshim-") and str(record.name).startswith(request_logs.LIBRARIES)
