"""The thread that sends a journal to Cloud Logging, and turns to the fallback while it cannot."""

from __future__ import annotations

import contextlib
import threading
import time
from typing import Any

from mlshim._core.threads import Role, start_thread
from mlshim._logs import entries, journal, selftest, streams
from mlshim._logs.fallback import Fallback
from mlshim._logs.journal import Cursor, Journal, Segment
from mlshim._logs.transport import Transport
from mlshim._logs.verdicts import Failure, no_network
from mlshim.findings import Finding

_TICK_SECONDS = 0.25
_REQUEST_SECONDS = 10.0
_BATCH_BYTES = 2 * 2**20  # A request may weigh 10 MB.
_PROBE_BYTES = 2**18  # While requests fail, large ones would only waste the network.
_GRACE_SECONDS = 4.0  # A shorter outage is retried without a word.
_LONGEST_PAUSE_SECONDS = 8.0


class Shipper:
    """Belongs to one process. It works only while that process leads the journal."""

    def __init__(self, journal: Journal, credentials: Any | None = None) -> None:
        self.journal = journal
        self.self_test: selftest.SelfTest | None = None
        self.threaded = False
        self.sent = 0
        """Requests that have been answered for good: the measure of progress."""
        self.refused_at = 0.0
        """When the latest request that was refused outright began."""
        self.failing = False
        self._transport = Transport(journal.target, credentials)
        self._fallback = Fallback(journal, needed=lambda: self.failing or self._stopped)
        self._wake = threading.Event()
        self._stopped = False
        self._failure: Failure | None = None
        self._failing_since = 0.0
        self._reported: Finding | None = None
        self._pause = 0.0
        self._retry_at = 0.0
        self._hurry_until = 0.0
        self._evicted = 0
        self._tell_evicted_at = 0.0

    def start(self) -> None:
        self.threaded = self._fallback.start() and start_thread(self._run, "logs", Role.SIDE)

    def hurry(self, seconds: float) -> None:
        """Somebody will wait this long: try now, and again soon."""
        self._hurry_until, self._retry_at = time.monotonic() + seconds, 0.0
        self._wake.set()

    def _run(self) -> None:
        said = False
        while not self._stopped:
            try:
                self.work(_REQUEST_SECONDS)
            except Exception as exc:  # Such as running out of descriptors, which may pass.
                if not said:
                    said = True
                    streams.complain(f"cannot read the log journal, and will keep trying: {exc!r}")
            due = self._retry_at - time.monotonic()
            if self._wake.wait(due if 0 < due < _TICK_SECONDS else _TICK_SECONDS):
                self._wake.clear()

    def work(self, seconds: float) -> None:
        """One round over the journal."""
        if not self.journal.lead():
            return
        if self.self_test is not None and (finding := self.self_test.finding) is not None:
            self.self_test = None
            if not finding and not self.sent:
                self._report(finding)
        if time.monotonic() >= self._retry_at:
            self._send_backlog(seconds)
        if self.failing and self.threaded and not self._stopped:
            self._evict()

    def _send_backlog(self, seconds: float) -> None:
        for segment in self.journal.segments():
            while lines := segment.read(Cursor.SENT, _PROBE_BYTES if self._failure else _BATCH_BYTES):
                if self._stopped or not self._send(lines, seconds):
                    return
                segment.advance(Cursor.SENT, len(lines))
            self._remove_if_done(segment)

    def _remove_if_done(self, segment: Segment) -> None:
        if segment.sealed:
            if segment.position(Cursor.SENT) < segment.size:
                self.note("dropped 1 log record: its process died while writing it")
            segment.remove()

    def _send(self, lines: bytes, seconds: float) -> bool:
        """Whether these lines are dealt with. Sending them again is safe, since the service knows their insertIds."""
        began = time.monotonic()
        if self._failure is None:
            self._failing_since = time.monotonic()
        failure = self._transport.write(lines, seconds)
        if self._stopped:
            return False
        if failure is not None and failure.kind != "invalid":
            self._back_off(failure, began)
            return False
        self.sent += 1
        self._failure, self._pause = None, 0.0
        if failure is not None:
            self._set_aside(lines, failure)
        elif self.failing:
            self.failing, self._reported = False, None
            self._tell_evicted()
            self.note("delivery to Cloud Logging has resumed, starting with the records that it missed", "INFO")
        return True

    def _back_off(self, failure: Failure, began: float) -> None:
        now = time.monotonic()
        self._failure = failure
        self._pause = min(max(0.05, self._pause * 2), _LONGEST_PAUSE_SECONDS)
        if failure.kind == "refused":
            self._pause = max(self._pause, 1.0)
        self._retry_at = now + (min(self._pause, 0.5) if now < self._hurry_until else self._pause)
        lasting = time.monotonic() - self._failing_since >= _GRACE_SECONDS
        if failure.kind == "refused" or (lasting and not self.failing):
            self._report(failure.finding)
        if failure.kind == "refused":
            self.refused_at = began

    def _report(self, finding: Finding) -> None:
        if finding != self._reported:
            self._reported = finding
            selftest.tell_stderr(finding)
            self._fallback.add(entries.verdict(finding))
        self.failing = True  # Last, so that the verdict is printed before the records.

    def _set_aside(self, lines: bytes, failure: Failure) -> None:
        """Entries that the service will never take must not hold up those behind them."""
        numbered = enumerate(lines.splitlines(keepends=True))
        bad = [line for index, line in numbered if failure.rejected is None or index in failure.rejected]
        selftest.tell_stderr(failure.finding)
        # Not a note in the journal, where it might be rejected in its turn, for ever.
        notice = f"mlshim: Cloud Logging rejected the next {len(bad)} log records: {failure.finding.detail}"
        self._fallback.add(entries.own("WARNING", notice) + b"".join(bad))

    def _evict(self) -> None:
        """Make room for new entries by giving up on sending the oldest, which the fallback has had."""
        excess = self.journal.size() - journal.MOST_BYTES * 3 // 4
        for segment in self.journal.segments() if excess > 0 else ():
            if excess > 0 and segment.sealed and self._fallback.has_had(segment):
                self._evicted += segment.entries_after(Cursor.SENT)
                excess -= segment.size
                segment.remove()
        if time.monotonic() >= self._tell_evicted_at:
            self._tell_evicted()

    def _tell_evicted(self) -> None:
        count, self._evicted = self._evicted, 0
        if count:
            self._tell_evicted_at = time.monotonic() + 60
            places = self._fallback.places
            self.note(f"dropped the oldest {count} log records from the full journal; they went to {places}")

    def note(self, text: str, severity: str = "WARNING") -> None:
        """Tell both stderr and the log, since either may be out of sight."""
        streams.complain(text)
        with contextlib.suppress(OSError):
            self.journal.append(entries.own(severity, f"mlshim: {text}"))
        self.journal.seal()  # The exit may have sealed the journal already, and waits only for sealed segments.

    def stop(self, deadline: float, limit: float, *, gave_up: bool) -> None:
        """Leave the journal, after handing what was not sent to the fallback.

        A place that takes nothing is given up at `deadline`, and a slow one at `limit`.
        """
        self._fallback.stop()
        self._stopped = True
        self._wake.set()
        if not self.journal.lead():
            return
        try:
            if gave_up:
                self._hand_over(deadline, max(deadline, limit))
            self._fallback.save(deadline, backlog=False)
            for segment in self.journal.segments():
                if segment.sealed and (gave_up or segment.position(Cursor.SENT) >= segment.size):
                    segment.remove()
        finally:
            self.journal.resign()

    def _hand_over(self, deadline: float, limit: float) -> None:
        unsent = self._evicted + self._count(Cursor.SENT)
        if not self.failing:
            self._report((self._failure or no_network(self._transport.caller, "no answer in time")).finding)
        # Half the time each at worst: a blocked stdout must not cost the saved log.
        self._fallback.print_backlog((time.monotonic() + deadline) / 2)
        self._fallback.save(deadline, backlog=True, limit=limit)
        self._fallback.print_backlog(limit)
        summary = f"{unsent} log records did not reach Cloud Logging; they went to {self._fallback.places}"
        if unprinted := self._count(Cursor.PRINTED):
            summary += f". The last {unprinted} were dropped from stdout, which was too slow"
        if self._fallback.saves and (unsaved := self._count(Cursor.SAVED)):
            summary += f". The last {unsaved} were dropped from the job dir, which was too slow"
        streams.complain(summary)

    def _count(self, cursor: Cursor) -> int:
        return sum(segment.entries_after(cursor) for segment in self.journal.segments())

    def send_late(self, line: bytes, seconds: float) -> None:
        """Deliver an entry at once, after `stop`."""
        deadline = time.monotonic() + seconds
        if seconds <= 0 or self.failing or self._transport.write(line, seconds) is not None:
            self.failing = True
            self._fallback.add(line)
            self._fallback.save(deadline, backlog=False)
