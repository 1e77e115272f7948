"""What makes it safe to run Google's libraries on a thread beside the trainer: no loops, and no half-done imports."""

from __future__ import annotations

import contextlib
import importlib
import logging
import os
import sys
import threading
import time
from collections.abc import Iterator

from mlshim._core import lifecycle, request_logs
from mlshim._logs import import_locks

_GIVE_WAY_SECONDS = 10.0
_MOST_IMPORT_SECONDS = 20.0

_delivering: set[int] = set()
_importing = threading.RLock()
_loaded: set[str] = set()
_import_time: tuple[float, float | None] = (0.0, None)  # Seconds so far, and when the current import began.
_hurried = threading.Event()


@contextlib.contextmanager
def delivering() -> Iterator[None]:
    """Whatever this thread logs meanwhile is caused by delivery. Delivering that too would never end."""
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


def load(*names: str) -> None:
    """Import modules, in order. A fork waits for this: the child would hang on a module that was half imported."""
    global _import_time
    if _loaded.issuperset(names):
        return
    with _importing:
        _import_time = (_import_time[0], time.monotonic())
        try:
            with import_locks.guarded():
                for name in names:
                    _import(name)
        finally:
            _import_time = (time.monotonic() - clock(), None)


def _import(name: str) -> None:
    try:
        importlib.import_module(name)
    except Exception:  # Modules that import each other can still be found incomplete by a second thread.
        time.sleep(0.5)
        importlib.import_module(name)
    _loaded.add(name)


def clock() -> float:
    """Monotonic seconds that stand still during our imports, so that a busy machine is not taken for a dead service."""
    now, (spent, since) = time.monotonic(), _import_time
    return now - min(spent + (now - since if since else 0.0), _MOST_IMPORT_SECONDS)


def give_way() -> None:
    """Wait a little for the trainer's own imports to end, so that ours do not cross them."""
    deadline = time.monotonic() + _GIVE_WAY_SECONDS
    while not _hurried.wait(0.05) and _trainer_is_importing() and time.monotonic() < deadline:
        pass


def hurry() -> None:
    """Somebody is waiting for delivery, so stop giving way."""
    _hurried.set()


def _trainer_is_importing() -> bool:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame is not None and frame.f_code.co_name != "_find_and_load":
        frame = frame.f_back
    return frame is not None


def _import_thread_pools() -> None:
    """Google's libraries need this module. It registers hooks, which goes wrong during a fork and at shutdown."""
    shutting_down = getattr(threading, "_SHUTTING_DOWN", False)
    if shutting_down:  # Its hook would never run now, but nor do we start a pool.
        threading._SHUTTING_DOWN = False  # type: ignore[attr-defined]
    try:
        importlib.import_module("concurrent.futures.thread")
    finally:
        if shutting_down:
            threading._SHUTTING_DOWN = True  # type: ignore[attr-defined]


def _before_fork() -> None:
    _importing.acquire(timeout=_MOST_IMPORT_SECONDS)  # Bounded: the import may be waiting for the thread that forks.


def _after_fork() -> None:
    with contextlib.suppress(RuntimeError):
        _importing.release()


def _reset() -> None:
    global _importing, _hurried
    _importing, _hurried = threading.RLock(), threading.Event()
    _delivering.clear()


_import_thread_pools()
if hasattr(os, "register_at_fork"):
    # Registered after logging's own hook, so it runs first: the import needs the lock which that one takes.
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork)
lifecycle.after_fork(_reset)
