"""Progress of long transfers: a live line on a terminal, an occasional log line in a job."""

from __future__ import annotations

import contextlib
import logging
import sys
import threading
import time

from mlshim._core import identity, notices
from mlshim._core.urls import Url
from mlshim._storage.store import MIB

_QUIET_SECONDS = 2.0
_TERMINAL_EVERY = 0.25
_JOB_EVERY = 30.0


class Progress:
    def __init__(self, verb: str, url: Url | str, total: int) -> None:
        self._label, self._total, self._done = f"{verb} {url}", total, 0
        self._started = time.monotonic()
        self._next = self._started + _QUIET_SECONDS
        self._drawn = False
        self._lock = threading.Lock()

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *_: object) -> None:
        if self._drawn:
            _draw("")

    def add(self, count: int) -> None:
        with self._lock:
            self._done = min(self._total, self._done + count)  # A retry sends some bytes twice.
            now = time.monotonic()
            if now < self._next:
                return
            elapsed = now - self._started
            on_terminal = _on_terminal()
            self._next = now + (_TERMINAL_EVERY if on_terminal else max(_JOB_EVERY - elapsed, 0) or _JOB_EVERY)
            figures = f"{self._done / MIB:.0f} of {self._total / MIB:.0f} MiB, {self._done / MIB / elapsed:.0f} MiB/s"
            if on_terminal:
                self._drawn = True
                _draw(f"{self._label if len(self._label) <= 44 else '...' + self._label[-41:]}: {figures}")
                return
        if elapsed >= _JOB_EVERY and identity.inside_job():
            if logging.getLogger("mlshim").hasHandlers():
                notices.inform(f"{self._label}: {figures}")
            else:  # Nothing would show it, and the service files stderr under ERROR.
                with contextlib.suppress(OSError, ValueError):
                    print(f"mlshim: {self._label}: {figures}", flush=True)


def _on_terminal() -> bool:
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):
        return False


def _draw(line: str) -> None:
    with contextlib.suppress(OSError, ValueError):
        print(f"\r\x1b[K{line}", end="", file=sys.stderr, flush=True)
