"""Where entries go while Cloud Logging does not take them: stdout and the job dir."""

from __future__ import annotations

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator

from mlshim._core.threads import Role, start_thread
from mlshim._logs import streams
from mlshim._logs.journal import Cursor, Journal, Segment
from mlshim._logs.saved import SavedLog

_CHUNK_BYTES = 4 * 2**20
# Writes start this small, and double while the link keeps up, so that a slow one is not taken for a dead one.
_FIRST_CHUNK_BYTES = 2**16
_LONGEST_ENTRY_BYTES = 2**18
_SLOW_WRITE_SECONDS = 10.0
# The service allows one write a second to a name, and bills each.
_SAVE_EVERY_SECONDS = 2.0
_RETRY_SECONDS = 10.0
_ROUND_SECONDS = 5.0
_TICK_SECONDS = 0.25


class Fallback:
    """Has a thread apart from the shipper's, so that neither a long backlog nor a hanging request holds up the other.

    That thread and the exit may both be in here; each place has its own lock, taken with a deadline.
    """

    def __init__(self, journal: Journal, needed: Callable[[], bool]) -> None:
        """`needed` says whether the journal's unsent entries belong here, which can change at any moment."""
        self.trouble: str | None = None
        """Why the last save failed."""
        self._journal = journal
        self._saved = SavedLog(journal.target)
        self._printing = threading.Lock()
        self._saving = threading.Lock()
        self._needed = needed
        self._loose: deque[bytes] = deque()
        self._save_at = 0.0
        self._chunk = _FIRST_CHUNK_BYTES
        self._write_seconds: float | None = None  # How long a write takes, while they work.
        self._used = threading.Event()
        self._stopped = False

    def start(self) -> bool:
        return start_thread(self._run, "logs", Role.SIDE)

    def stop(self) -> None:
        """End the thread. What is left is for the caller to print and save."""
        self._stopped = True
        self._used.set()

    def _run(self) -> None:
        self._used.wait()
        while not self._stopped:
            more = False
            with contextlib.suppress(Exception):  # The shipper says so where the journal cannot be read.
                if self._needed():
                    self.print_backlog(time.monotonic() + _ROUND_SECONDS)
                # A write at a time, each with the whole allowance: one given the leftovers would fail for no fault.
                if not self._stopped and time.monotonic() >= self._save_at:
                    more = self._save(time.monotonic() + max(_ROUND_SECONDS, self._allowance()), self._needed())
            if more:
                self._save_at = 0.0
            else:
                time.sleep(_TICK_SECONDS)

    @property
    def places(self) -> str:
        folder = self._saved.folder
        if folder is None:
            return "stdout only, since there is no job dir"
        return f"stdout only, since {folder} cannot be written" if self.trouble else f"stdout and {folder}/"

    @property
    def saves(self) -> bool:
        return self._saved.folder is not None and self.trouble is None

    def has_had(self, segment: Segment) -> bool:
        """Whether all of a segment has gone to every place that works."""
        cursors = (Cursor.PRINTED, Cursor.SAVED) if self.saves else (Cursor.PRINTED,)
        return not any(segment.read(cursor, _LONGEST_ENTRY_BYTES) for cursor in cursors)

    def add(self, lines: bytes) -> None:
        """Print entries that are not waiting in the journal, and keep them for the next save."""
        streams.echo(lines.splitlines(), self._journal.target.labels)
        if self._saved.folder and sum(map(len, self._loose.copy())) < _CHUNK_BYTES:
            self._loose.append(lines)
        self._used.set()

    def print_backlog(self, deadline: float) -> None:
        with self._holding(self._printing, deadline) as held:
            if held:
                self._print(deadline)

    def _print(self, deadline: float) -> None:
        labels = self._journal.target.labels
        for segment in self._journal.segments():
            while lines := segment.read(Cursor.PRINTED, _LONGEST_ENTRY_BYTES):
                if time.monotonic() > deadline or not self._needed() or not streams.echo(lines.splitlines(), labels):
                    return
                segment.advance(Cursor.PRINTED, len(lines))

    def save(self, deadline: float, *, backlog: bool, limit: float = 0.0) -> None:
        """Also waits for a write that the thread has begun, which an exit would cut off.

        It goes on past `deadline`, up to `limit`, for as long as the job dir takes what it is given.
        """

        def until() -> float:
            return max(deadline, min(limit, time.monotonic() + self._allowance()))

        with self._holding(self._saving, until()) as held:
            if not held:
                self.trouble = "an earlier save is still waiting for its answer"
                return
        while time.monotonic() < until():
            chunk = self._chunk
            if not self._save(until(), backlog):
                if self.trouble is None or chunk <= _FIRST_CHUNK_BYTES:
                    return
                deadline = max(deadline, min(limit, time.monotonic() + _ROUND_SECONDS))  # A small write may still fit.

    def _allowance(self) -> float:
        return 0.0 if self._write_seconds is None else _ROUND_SECONDS + 4 * self._write_seconds

    def _save(self, deadline: float, backlog: bool) -> bool:
        """One write. True where it worked, and more is waiting."""
        if not self._saved.folder:
            return False
        with self._holding(self._saving, deadline) as held:
            if not held:
                self.trouble = "an earlier save is still waiting for its answer"
                return False
            try:
                return time.monotonic() < deadline and self._save_chunk(backlog, deadline)
            except OSError as exc:
                if self.trouble is None:
                    streams.complain(f"cannot save logs in the job dir either: {exc}")
                self.trouble, self._save_at = str(exc), time.monotonic() + _RETRY_SECONDS
                self._chunk, self._write_seconds = _FIRST_CHUNK_BYTES, None
                return False

    def _save_chunk(self, backlog: bool, deadline: float) -> bool:
        """One write, for all the workers' segments. True where more is waiting."""
        loose, taken, room = self._loose.copy(), {}, self._chunk
        for segment in self._journal.segments() if backlog else ():
            if room <= 0:
                break
            lines = segment.read(Cursor.SAVED, room) or segment.read(Cursor.SAVED, _LONGEST_ENTRY_BYTES)
            if lines and self._needed():
                start = segment.position(Cursor.SAVED)
                taken[segment.path] = (start, lines)
                room -= room if segment.size - start > room else len(lines)
        if not loose and not taken:
            return False
        began = time.monotonic()
        self._saved.add(b"".join([*loose, *(lines for _, lines in taken.values())]), deadline - time.monotonic())
        took = time.monotonic() - began
        self._write_seconds = took if room <= 0 else max(took, self._write_seconds or 0.0)
        if room <= 0 and took < _SLOW_WRITE_SECONDS:
            self._chunk = min(self._chunk * 2, _CHUNK_BYTES)
        for _ in loose:
            self._loose.popleft()
        self.trouble, self._save_at = None, time.monotonic() + _SAVE_EVERY_SECONDS
        for segment in self._journal.segments():
            if segment.path in taken:
                start, lines = taken[segment.path]
                segment.advance(Cursor.SAVED, start + len(lines) - segment.position(Cursor.SAVED))
        return room <= 0

    @staticmethod
    @contextlib.contextmanager
    def _holding(lock: threading.Lock, deadline: float) -> Iterator[bool]:
        held = lock.acquire(timeout=max(0.0, deadline - time.monotonic()))
        try:
            yield held
        finally:
            if held:
                lock.release()
