"""This process's handles on drafts: what it tells their records, the clock that stores what is owed, and the exit."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType

from mlshim._core import lifecycle, notices
from mlshim._core.threads import Role, start_thread
from mlshim._mirror import area, copies, endings, sharing, unsaved
from mlshim._mirror import draft as drafts
from mlshim._mirror.draft import Copier, Draft
from mlshim._mirror.states import Event, State
from mlshim._storage.store import KIB

_TICK_SECONDS = 0.2
_FIRST_SECONDS = 1.0
_LEAST_SECONDS = 3.0  # The service allows about one write a second to a name.
_MOST_SECONDS = 600.0
# Under soft delete each store leaves a copy of the whole object that is billed for a week. This bounds their growth.
_BYTES_A_SECOND = 256 * KIB

# An ordered set. Handles are dropped at any moment, in any thread, so no lock may guard it.
_holds: dict[Hold, None] = {}
_clock_running = threading.Lock()
_forks = 0


class Hold:
    """One handle on a draft. Subclasses know the handle: a file object, or a library's native one."""

    copier: Copier | None = None

    def __init__(self, draft: Draft) -> None:
        self.draft = draft
        self.lent = False
        """Its descriptor has been handed out, so a child or a map may be meant to go on writing."""
        self._pid, self._forks = os.getpid(), _forks
        self._failures, self._handling = endings.failures(), id(sys.exc_info()[1])
        self._let_go_at: float | None = None  # When the program's own handle went, if the draft is held for others.
        self._flushed: int | None = None
        self._sent: object = None  # What `_progress` was at the last store.
        self._flushes, self._due = 0, 0.0
        self._publishing = threading.Lock()
        endings.watch()
        _holds[self] = None
        lifecycle.on_ending(lifecycle.Phase.FILES, _at_ending)
        _start_clock()

    @property
    def is_ours(self) -> bool:
        """False in a forked child."""
        return self._pid == os.getpid()

    @property
    def is_open(self) -> bool:
        return self in _holds

    def in_use(self) -> bool:
        """For a handle that gives no sign when it goes."""
        return True

    def flush_buffers(self) -> None:
        """Bring the draft up to date with what the handle holds."""

    def close_handle(self) -> None:
        """At the very end of the process. The handle need not tell of it."""

    def is_being_written(self) -> bool:
        """Whether another thread is in the middle of it."""
        return False

    def flushed(self) -> None:
        if self._flushed is None:
            self._due = time.monotonic() + _FIRST_SECONDS
            self.draft.apply(Event.FLUSH)
        with contextlib.suppress(OSError):
            self._flushed = self.draft.size()
        self._flushes += 1

    def sync(self) -> None:
        """For a native library's `flush`. It is stored at once, unless that was done a moment ago."""
        is_first = self._flushed is None
        self.flushed()
        if self.is_ours and (is_first or time.monotonic() >= self._due):
            self._publish()

    def _progress(self) -> tuple[int | None, object]:
        """How much is owed, and something that changes with it. Flushes by other processes cannot be seen from here."""
        if self.copier is not None:
            return None, self._flushes
        if self._forks != _forks or self.lent or len(self.draft.record.holders) > 1:
            about = os.stat(self.draft.path)
            return None, (about.st_size, about.st_mtime_ns, self._flushes)
        return self._flushed, self._flushes

    def _publish(self) -> None:
        # A library may flush with a lock held that the clock's copier is waiting for, so neither waits for the other.
        if not self._publishing.acquire(blocking=False):
            return
        started = time.monotonic()
        try:
            up_to, progress = self._progress()
            self.draft.apply(Event.TICK, up_to=up_to, copier=self.copier)
            self._sent = progress
        finally:
            self._publishing.release()
            took, size = time.monotonic() - started, self.draft.record.stored or 0
            self._due = time.monotonic() + max(_LEAST_SECONDS, 5 * took, min(size / _BYTES_A_SECOND, _MOST_SECONDS))

    def tick(self) -> None:
        now = time.monotonic()
        if self._let_go_at is not None:
            if now - self._let_go_at > _TICK_SECONDS and not self._is_open_elsewhere():
                self.let_go(Event.DROP)
        elif not self.in_use():
            self.let_go(Event.DROP)
        if not self.is_open:
            return
        if self._flushed is None and self._forks != _forks:
            self.draft.refresh()
            self._flushed = 0 if self.draft.record.state is State.OWED else None
        if self._flushed is not None and now >= self._due and self._progress()[1] != self._sent:
            self._publish()

    def _is_open_elsewhere(self) -> bool:
        return sharing.is_open_for_writing(self.draft.path, search=self.lent or self._forks != _forks)

    def _is_outlived(self) -> bool:
        return self._is_open_elsewhere() and bool(sharing.writers(self.draft.path) - {str(os.getpid())})

    def closed(self, *, failed: bool = False) -> None:
        """The program has closed the handle, so a failure is its to hear of."""
        if failed or endings.in_failed_with(self._handling):
            self.let_go(Event.CUT, "an exception left its `with` block")
        else:
            self._release(Event.CLOSE, "")

    def dropped(self, frame: FrameType | None) -> None:
        """The handle has gone without being closed, by the doing of the code in `frame`."""
        self._let_go_at = time.monotonic() + _FIRST_SECONDS
        endings.judge_drop(frame, lambda event: self.let_go(event, "the code that was writing it raised an exception"))

    def hand_over(self) -> None:
        """Native code has the draft open, and will give no sign when it closes it."""
        self.lent, self._let_go_at = True, time.monotonic()

    def let_go(self, event: Event, why: str = "") -> None:
        """Where nobody is there to catch an error."""
        if event is Event.DROP:
            event, why = self.fate()
        with self._unheard():
            self._release(event, why)

    def fate(self) -> tuple[Event, str]:
        """What it means that the handle was never closed."""
        record = self.draft.record
        if self.is_being_written():
            return Event.CUT, "a daemon thread was still writing it when the process ended"
        if endings.failures() != self._failures and not (record.kind == "append" and record.text):
            return Event.CUT, "it was never closed, and the program failed or was stopped"
        if self.draft.area.supervised and lifecycle.ending() and endings.exit_is_unseen():
            return Event.EXIT_UNSEEN, ""
        return Event.DROP, ""

    @contextlib.contextmanager
    def _unheard(self) -> Iterator[None]:
        try:
            yield
        except OSError as exc:
            unsaved.fail_at_exit(self.draft.url, exc)

    def _release(self, event: Event, why: str) -> None:
        draft = self.draft
        if not self.is_ours:
            if event is Event.CLOSE or event is Event.DROP:  # The parent may have exited, and left it to us.
                with draft.locked():
                    if not draft.is_held() and not self._is_open_elsewhere():
                        draft.release(event, why)
            return
        with draft.locked() as record:
            if not self.is_open:
                return
            others = record.holders.count(draft.area.member) > 1 or any(
                member != draft.area.member and draft.area.is_alive(member) for member in record.holders
            )
            if event is Event.CUT or others or record.state is State.ENDED or not self._is_open_elsewhere():
                del _holds[self]
                if others and event is Event.CLOSE and self.copier is None:
                    draft.apply(Event.FLUSH)
                draft.release(event, why)
                return
            # A forked worker that merely inherited it must not hold up the store. One that was given it must.
            self._let_go_at = time.monotonic()
            if not self.lent or record.state is State.OWED:
                draft.apply(event, why, copier=self.copier)
                if not self.lent and self.copier is None and record.state is State.OWED:
                    draft.mark_closed()

    def discard(self) -> None:
        """For a handle that could not be made after all."""
        with self.draft.locked() as record:
            _holds.pop(self, None)
            self.draft.release(Event.REMOVE if len(record.holders) == 1 else Event.CUT)

    def end(self, *, last: bool) -> None:
        """The process is ending. Unless this is the `last` call, exit handlers may still write to it and close it."""
        if self.is_being_written() and not last:
            return
        event, why = self.fate()
        with self._unheard():
            with contextlib.suppress(OSError, ValueError):
                self.close_handle() if last and not self.is_being_written() else self.flush_buffers()
            with self.draft.locked() as record:
                if not self.is_open:
                    return
                alone = not any(
                    each != self.draft.area.member and self.draft.area.is_alive(each) for each in record.holders
                )
                if not last:
                    if alone and not (self.lent and self._let_go_at and event is not Event.CUT):
                        self.draft.apply(event, why, copier=self.copier)
                    return
                del _holds[self]
                if alone and self._let_go_at and self.lent and event is Event.DROP and self._is_outlived():
                    self.draft.apply(event, why, copier=self.copier)  # Its record stays.
                elif alone and self.copier and self.in_use():
                    self.draft.apply(event, why, copier=self.copier)
                    if record.state is not State.LEFT_OPEN:
                        self.draft.delete()
                else:
                    self.draft.release(event, why)


def mine(wanted: Callable[[Hold], bool] = lambda _: True) -> list[Hold]:
    """Oldest first."""
    return [hold for hold in list(_holds) if wanted(hold)]


def collect(*, heard: bool = False) -> None:
    """Store now the drafts whose last user has gone without a sign, as a child does when it exits."""
    for hold in mine(lambda hold: hold._let_go_at is not None and hold.lent):
        if not hold._is_open_elsewhere():
            hold.closed() if heard else hold.let_go(Event.DROP)


def _start_clock() -> None:
    if _clock_running.acquire(blocking=False) and not start_thread(_run_clock, "files", Role.DISPATCH):
        _clock_running.release()


def _run_clock() -> None:
    try:
        while _holds:
            time.sleep(_TICK_SECONDS)
            for hold in mine() if lifecycle.ending() is None else ():
                try:
                    hold.tick()
                except Exception as exc:
                    if hold.is_open and hold.draft.record.state is not State.ENDED:
                        notices.warn_once(f"could not store {hold.draft.url} yet, and will try again: {exc}")
            for hold in mine()[:1]:
                copies.give_way(hold.draft.area)
    finally:
        _clock_running.release()
    if _holds:  # One was opened as the loop ended.
        _start_clock()


def _at_ending(how: lifecycle.Ending) -> None:
    for hold in mine():
        hold.end(last=area.is_last_word(how))


def _on_leaving(place: area.Area) -> None:
    for hold in mine(lambda hold: hold.draft.area is place):
        hold.end(last=True)
    for each in drafts.every(place):
        with each.locked() as record:  # Waits for a thread that is storing it.
            if (
                record.state is not State.ENDED
                and place.member in record.holders
                and record.state is not State.LEFT_OPEN
            ):
                record.holders[:] = [member for member in record.holders if member != place.member]
                each.save()
        if record.state is not State.LEFT_OPEN:
            each.finish_for_the_dead(exited_well=False)


def _on_first_join(place: area.Area) -> None:
    for each in drafts.every(place):
        if not place.supervised:
            each.finish_for_the_dead(exited_well=False)


def _count_fork() -> None:
    global _forks
    _forks += 1


def _in_child() -> None:
    global _clock_running
    _clock_running = threading.Lock()
    _holds.clear()


area.on_leaving.insert(0, _on_leaving)
area.on_first_join.append(_on_first_join)
lifecycle.after_fork(_in_child)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_count_fork)
