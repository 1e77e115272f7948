"""When a draft is stored: on close, after a flush, once its handle is dropped, or as the process ends."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from typing import IO, Any

from mlshim._core import lifecycle, notices
from mlshim._core.threads import Role, start_thread
from mlshim._mirror import unwinding
from mlshim._mirror.draft import Draft
from mlshim._storage import errors

_DROPPED_SECONDS = 1.0
_FIRST_PUBLISH_SECONDS = 1.0
_PUBLISH_SECONDS = 3.0  # The service allows about one write a second to a name.
_TICK_SECONDS = 0.2

# Dicts as ordered sets. Handles are dropped at any moment, in any thread, so no lock may guard these.
_open: dict[Pending, None] = {}
_dropped: dict[Pending, None] = {}
_closing: dict[Pending, threading.RLock] = {}  # Each lock is held while its file is on its way to the bucket.
_settling = threading.RLock()
_clock_running = threading.Lock()


def _crashed() -> bool:
    ending = lifecycle.ending()
    return lifecycle.uncaught() is not None or (ending is not None and ending.kind == "error")


class Pending:
    """The fate of one draft. Only the process that opened it ever stores it."""

    def __init__(self, draft: Draft, *, publishes: bool) -> None:
        self.draft = draft
        self.failed = False
        """Its `with` block raised."""
        self.dropped = False
        self.entered_by: threading.Thread | None = None
        """The thread whose `with` block holds it."""
        self.layers: list[IO[Any]] = []
        """The layers under the caller's handle. Held here, or the collector could close them before it has flushed."""
        self.handle: weakref.ref[IO[Any]] | None = None
        self._publishes = publishes
        self._quiet = 0
        self._flushed: int | None = None  # The spool's size at the caller's last flush.
        self._published = -1
        self._changed = False
        self._shared = False
        self._due = 0.0
        self._handling = sys.exc_info()[1]
        self._opened_after_crash = _crashed()
        _open[self] = None
        lifecycle.on_ending(lifecycle.Phase.FILES, _at_ending)
        _start_clock()

    @property
    def is_ours(self) -> bool:
        return self.draft.pid == os.getpid()

    @contextlib.contextmanager
    def quiet(self) -> Iterator[None]:
        """Flushes inside this block are the io module's own, and publish nothing."""
        self._quiet += 1
        try:
            yield
        finally:
            self._quiet -= 1

    def flushed(self) -> None:
        if self._quiet or not self._publishes or not self.is_ours or self not in _open:
            return
        if self._flushed is None:
            self._due = time.monotonic() + _FIRST_PUBLISH_SECONDS
            self.draft.leave_note()
        self._flushed, self._changed = self.draft.size(), True

    def closed(self) -> None:
        """The raw layer has closed, so the spool is complete."""
        self.layers.clear()
        if self not in _open:
            return
        if self.dropped and not (lifecycle.ending() or unwinding.in_pool_worker()):
            self._due = time.monotonic() + _DROPPED_SECONDS
            _dropped[self] = None
            del _open[self]
            return
        with (lock := threading.RLock()):
            _closing[self] = lock
            del _open[self]
            try:
                self._finish()
            finally:
                _closing.pop(self, None)

    def _finish(self) -> None:
        settle()  # In `f = open(p, "w")` the previous `f` is dropped only now, and must not land on top of this one.
        if self.dropped:
            self.store_dropped()
        elif self._flushed is None and (self.failed or unwinding.in_failed_with(self._handling)):
            self._discard("an exception left its `with` block")
        else:
            self._store()

    def forget(self) -> None:
        _open.pop(self, None)
        self.draft.release()

    def store_dropped(self) -> None:
        if _crashed() and not self._opened_after_crash and not self._is_log():
            self._discard("it was never closed, and the process is ending on an exception")
            return
        try:
            self._store()
        except OSError as exc:  # Nobody is there to catch it.
            notices.warn(f"a file that was never closed could not be stored: {exc}")

    def _is_log(self) -> bool:
        return self._flushed is not None or self.draft.kind == "append"

    def _discard(self, why: str) -> None:
        self.draft.release()
        notices.warn(f"{self.draft.url} was left as it was, since {why}")

    def _store(self, *, last: bool = True) -> None:
        draft = self.draft
        try:
            draft.store(last=last)
        except Exception as exc:
            if draft.broken is not None:
                raise
            raise errors.with_kept_copy(exc, draft.keep_unsaved(), draft.url) from None
        except BaseException:
            notices.warn(f"storing {draft.url} was interrupted. What you wrote is kept in {draft.keep_unsaved()}")
            raise
        finally:
            if last:
                draft.release()

    def publish_if_due(self) -> None:
        started = time.monotonic()
        if self._flushed is None or started < self._due:
            return
        try:
            # Forked children write to the same spool, and their flushes cannot be seen from here.
            size = self.draft.size() if self._shared else self._flushed
            if not self._changed and size == self._published:
                return
            self._changed = False
            self.draft.store(size)
            self._published = size
        except Exception as exc:
            self._changed = True
            if self in _open:
                notices.warn_once(f"could not publish {self.draft.url} yet, and will try again: {exc}")
        # A large file is sent whole each time, so keep that to a small share of the job's time.
        self._due = time.monotonic() + max(_PUBLISH_SECONDS, 5 * (time.monotonic() - started))

    def end(self, how: lifecycle.Ending) -> None:
        """Store a file that is still open, and leave it open: later exit handlers may write to it and close it."""
        if how.kind != "exit" and not self._opened_after_crash and not self._is_log():
            del _open[self]
            self._discard("it was still being written when the process was stopped")
            return
        if self._is_half_written():
            return  # Its thread may yet finish it.
        try:
            handle = self.handle() if self.handle else None
            if handle is not None:
                with self.quiet(), contextlib.suppress(ValueError):
                    handle.flush()
            self._store(last=False)
        except OSError as exc:
            self.forget()
            notices.warn(f"a file that was left open could not be stored: {exc}")
        self.draft.unlink()

    def _is_half_written(self) -> bool:
        thread = self.entered_by
        if thread is None or thread is threading.current_thread():
            return False
        return thread.is_alive() and not self._is_log()

    def close_as_dropped(self) -> None:
        self.dropped = True
        if self._is_half_written():
            _open.pop(self, None)
            self._discard("a daemon thread was still writing it when the process ended")
        elif self.handle and (handle := self.handle()):
            handle.close()


def settle(*, only_due: bool = False) -> None:
    """Store the files whose handles were dropped. Every storage call does this first, so that it sees them."""
    if not _dropped:
        return
    with _settling:
        for pending in list(_dropped):
            if pending in _dropped and not (only_due and time.monotonic() < pending._due):
                try:
                    if pending.draft.fd >= 0 and pending.dropped:
                        pending.dropped = False  # A warning may come back here through a log handler.
                        pending.store_dropped()
                finally:
                    _dropped.pop(pending, None)


def _start_clock() -> None:
    if _clock_running.acquire(blocking=False) and not start_thread(_run_clock, "files", Role.DISPATCH):
        _clock_running.release()


def _run_clock() -> None:
    try:
        while _open or _dropped:
            time.sleep(_TICK_SECONDS)
            settle(only_due=True)
            for pending in list(_open):
                pending.publish_if_due()
    finally:
        _clock_running.release()
    if _open or _dropped:  # One was opened as the loop ended.
        _start_clock()


def _at_ending(how: lifecycle.Ending) -> None:
    settle()
    for pending in list(_open):
        pending.end(how)
    for lock in list(_closing.values()):
        with lock:  # Waits for the thread that is storing it.
            pass


def _after_exit_handlers() -> None:
    """Store what a handler that ran after ours wrote to a file left open."""
    for pending in list(_open):
        pending.close_as_dropped()


def _before_fork() -> None:
    settle()  # The child may be about to read them.
    for pending in list(_open):
        pending._shared = True


def _in_child() -> None:
    global _settling, _clock_running
    _settling, _clock_running = threading.RLock(), threading.Lock()
    _open.clear()
    _dropped.clear()
    _closing.clear()


lifecycle.after_exit_handlers(_after_exit_handlers)
lifecycle.after_fork(_in_child)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork)
