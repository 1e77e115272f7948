"""One process's way to one target: the journal it appends to, and the shipper behind that."""

from __future__ import annotations

import threading
import time
from typing import Any

from mlshim._logs import streams
from mlshim._logs.journal import Cursor, Journal
from mlshim._logs.shipper import Shipper

_LATE_SECONDS = 2.0


class Channel:
    def __init__(self, journal: Journal, credentials: Any | None = None) -> None:
        self.journal = journal
        self._credentials = credentials
        self._begin()

    def _begin(self) -> None:
        self.shipper = Shipper(self.journal, self._credentials)
        self.started = False
        self._closed_by: int | None = None
        self._late_seconds = _LATE_SECONDS
        self._overflowed = 0
        self._overflow_cause: str | None = None
        self._tell_overflow_at = 0.0
        self._stuck: tuple[float, dict[str, int], int] = (0.0, {}, 0)

    def forget_parent(self) -> None:
        """In a forked child, which has neither the parent's thread nor a right to its connections."""
        self.journal.forget_parent()
        self._begin()

    def add(self, line: bytes) -> None:
        if self._closed_by is not None:
            self._add_late(line)
            return
        try:
            self.journal.append(line)
        except OSError as exc:
            self._overflow(line, exc)
        else:
            if self._overflowed and time.monotonic() >= self._tell_overflow_at:
                self.tell_overflow()

    def _overflow(self, line: bytes, error: OSError) -> None:
        if self._overflow_cause is None:  # Said now, since a worker may be killed before it can give the count.
            streams.complain(f"the log journal has no room ({error.strerror}); records go to stdout until it has")
        self._overflowed, self._overflow_cause = self._overflowed + 1, error.strerror or "no room"
        streams.show(line, self.journal.target.labels)

    def tell_overflow(self) -> None:
        count, self._overflowed = self._overflowed, 0
        if count:
            self._tell_overflow_at = time.monotonic() + 60
            cause = self._overflow_cause
            self.shipper.note(f"dropped {count} log records from the journal ({cause}); they went to stdout only")

    def _add_late(self, line: bytes) -> None:
        """An exit hook that runs after ours may still log. Nothing would come back for its entry, so it waits."""
        if threading.get_ident() != self._closed_by:
            streams.echo(line.splitlines(), self.journal.target.labels)
            return
        began = time.monotonic()
        self.shipper.send_late(line, self._late_seconds)
        self._late_seconds -= time.monotonic() - began

    def close(self) -> None:
        """Take no more entries into the journal."""
        self._closed_by = threading.get_ident()
        self.journal.seal()

    def waited_in_vain(self) -> float:
        """Seconds that flushes have waited since anything was last sent. They count against the next wait."""
        seconds, ends, behind = self._stuck
        return seconds if self.behind(Cursor.SENT, ends) == behind else 0.0

    def count_wait(self, seconds: float, ends: dict[str, int]) -> None:
        if behind := self.behind(Cursor.SENT, ends):
            self._stuck = (self.waited_in_vain() + seconds, ends, behind)

    def ends(self) -> dict[str, int]:
        return {segment.path: segment.size for segment in self.journal.segments()}

    def behind(self, cursor: Cursor, ends: dict[str, int], *, sealed_too: bool = False) -> int:
        """Bytes that the cursor has yet to pass to reach `ends`. Live workers may add more for ever."""
        total = 0
        for segment in self.journal.segments():
            end = segment.size if sealed_too and segment.sealed else ends.get(segment.path, 0)
            total += max(0, end - segment.position(cursor))
        return total
