"""Locks between the threads and processes of one machine. A process that dies lets go of its own."""

from __future__ import annotations

import contextlib
import os
import threading
import time
import weakref
from collections.abc import Iterator

from mlshim._core import lifecycle

try:
    import fcntl
except ImportError:  # Then each process has a mirror to itself.
    fcntl = None  # type: ignore[assignment]

BETWEEN_PROCESSES = fcntl is not None

# A forked child closes these. Otherwise it would keep a lock taken after its parent's death.
_descriptors: set[int] = set()
_in_process: weakref.WeakValueDictionary[str, _ThreadLock] = weakref.WeakValueDictionary()
_table = threading.RLock()
_thread = threading.local()


class _ThreadLock:
    def __init__(self) -> None:
        self.lock, self.depth = threading.RLock(), 0


def take(path: str, *, shared: bool = False, seconds: float | None = None) -> int | None:
    """Lock a file, made if need be, and return its descriptor. None if that takes longer than `seconds`."""
    give_up, pause = time.monotonic() + (seconds or 0), 0.001
    while True:
        fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        _descriptors.add(fd)
        try:
            if fcntl is None:
                return fd
            fcntl.flock(fd, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if seconds is None else fcntl.LOCK_NB))
            if os.fstat(fd).st_nlink:  # Otherwise its last holder removed it while we waited.
                return fd
        except BlockingIOError:
            release(fd)
            if time.monotonic() >= give_up:
                return None
            time.sleep(pause)
            pause = min(1.3 * pause, 0.05)
            continue
        except BaseException:
            release(fd)
            raise
        release(fd)


def release(fd: int) -> None:
    if fd in _descriptors:
        if fcntl is not None:
            fcntl.flock(fd, fcntl.LOCK_UN)  # A child that native code has forked may have the descriptor too.
        _descriptors.discard(fd)
        os.close(fd)


def is_taken(path: str, *, shared: bool = False) -> bool:
    """`shared` is how its holders take it. Two who ask about such a lock at once may take each other for one."""
    if fcntl is None:
        return os.path.exists(path)
    try:
        fd = os.open(path, os.O_RDONLY)
    except OSError:
        return False
    try:
        fcntl.flock(fd, (fcntl.LOCK_EX if shared else fcntl.LOCK_SH) | fcntl.LOCK_NB)
        fcntl.flock(fd, fcntl.LOCK_UN)
    except BlockingIOError:
        return True
    finally:
        os.close(fd)
    return False


def _thread_lock(name: str) -> _ThreadLock:
    with _table:
        return _in_process.setdefault(name, _ThreadLock())


@contextlib.contextmanager
def among_threads(name: str, *, wait: bool = True) -> Iterator[bool]:
    """Gives whether it was had. Unlike a plain lock, it is free in a forked child."""
    local = _thread_lock(name)
    had = local.lock.acquire(wait)
    try:
        yield had
    finally:
        if had:
            local.lock.release()


@contextlib.contextmanager
def held(path: str, seconds: float | None = None) -> Iterator[bool]:
    """Gives whether it was had within `seconds`. Its holder may take it again, as a finaliser would.

    Where the file cannot be made, as on a full disk, only this process's threads are kept out.
    """
    local = _thread_lock(path)
    if not local.lock.acquire(timeout=-1 if seconds is None else seconds):
        yield False
        return
    fd, had = None, True
    local.depth += 1
    _thread.depth = getattr(_thread, "depth", 0) + 1
    try:
        if local.depth == 1:
            with contextlib.suppress(OSError):
                fd = take(path, seconds=seconds)
                had = fd is not None
        yield had
    finally:
        if fd is not None and fd in _descriptors:
            with contextlib.suppress(OSError):
                os.remove(path)
            release(fd)
        _thread.depth -= 1
        local.depth -= 1
        local.lock.release()


def in_critical_section() -> bool:
    return getattr(_thread, "depth", 0) > 0


def _let_go() -> None:
    global _table, _in_process
    _table, _in_process = threading.RLock(), weakref.WeakValueDictionary()
    while _descriptors:
        with contextlib.suppress(OSError):
            os.close(_descriptors.pop())


lifecycle.after_fork(_let_go)
