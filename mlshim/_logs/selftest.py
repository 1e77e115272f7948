"""The permission self-test: one real write, since a dry run may not check IAM."""

from __future__ import annotations

import os
import threading
import time
from typing import Any

from mlshim._core import lifecycle
from mlshim._core.threads import Background, Role, start_thread
from mlshim._logs import entries, streams, verdicts
from mlshim._logs import target as _target
from mlshim._logs.saved import SavedLog
from mlshim._logs.target import Target
from mlshim._logs.transport import Transport, load
from mlshim.findings import Finding, as_text

_SECONDS = 9.0
_TRIES = 4
_SAVE_SECONDS = 3.5

_Subject = tuple[str | None, str, int]

_passed: set[_Subject] = set()
_started: dict[_Subject, SelfTest] = {}
_announced: set[Finding] = set()


def _attempt(transport: Transport) -> Finding:
    deadline = time.monotonic() + _SECONDS - 1
    line = entries.own("DEBUG", "mlshim: self-test: this task can write to Cloud Logging")
    for tries in range(1, _TRIES + 1):
        failure = transport.write(line, deadline - time.monotonic())
        if failure is None:
            return verdicts.passed(transport.caller)
        if failure.kind != "transient" or tries == _TRIES or time.monotonic() + 1.5 > deadline:
            break
        time.sleep(0.1 * tries)
    assert failure is not None
    return failure.finding


def _too_slow(transport: Transport) -> Finding:
    return verdicts.no_network(transport.caller, "no answer in time").finding


def _subject(target: Target, credentials: Any | None) -> _Subject:
    return target.project, str(_target.endpoint()), id(credentials)


def _own_log(target: Target) -> Target:
    return target._replace(name="mlshim")


def check_logging() -> Finding:
    """Write one entry to Cloud Logging, and say whether that worked, or why not and what to do. Waits under 10 s."""
    target = _target.current()
    transport = Transport(_own_log(target))
    load()
    # On a thread, since neither a name look-up nor a reply that trickles in obeys a socket's timeout.
    task = Background(lambda: _attempt(transport), "self-test", Role.SIDE)
    if not task.wait(_SECONDS):
        return _too_slow(transport)
    finding = task.result()
    if finding.status == "ok":
        _passed.add(_subject(target, None))
    return finding


def tell_stderr(finding: Finding) -> None:
    if finding not in _announced:
        _announced.add(finding)
        streams.complain(as_text([finding]))


class SelfTest:
    """A run in the background, whose failure goes to stderr and the job dir."""

    def __init__(self, target: Target, credentials: Any | None) -> None:
        self.finding: Finding | None = None
        self.pid = os.getpid()
        self._transport = Transport(_own_log(target), credentials)
        self._saved = SavedLog(target, "self-test" if not _started else f"self-test{len(_started) + 1}")
        self._publishing = threading.Lock()
        self._done = threading.Event()
        load()
        self._threaded = start_thread(self._run, "self-test", Role.SIDE)

    def _run(self) -> None:
        self._publish(_attempt(self._transport), _SAVE_SECONDS)

    def _publish(self, finding: Finding, seconds: float) -> None:
        if not self._publishing.acquire(blocking=False):
            return
        self.finding = finding
        try:
            if finding.status != "ok":
                tell_stderr(finding)
                if self._saved.folder:
                    self._saved.add(entries.verdict(finding), seconds)
        except OSError as exc:
            streams.complain(f"could not save that verdict in the job dir: {exc}")
        finally:
            self._done.set()

    def finish(self, give_up_at: float, deadline: float) -> None:
        """At exit: wait for the verdict until `give_up_at`, and for it to be saved until `deadline`."""
        if not self._threaded and not self._done.is_set():
            self._run()
        if not self._ends_by(give_up_at):
            self._publish(_too_slow(self._transport), max(0.5, deadline - time.monotonic()))
            self._ends_by(deadline)

    def _ends_by(self, moment: float) -> bool:
        return self._done.wait(max(0.0, moment - time.monotonic()))


def start(target: Target, credentials: Any | None = None) -> SelfTest | None:
    """The self-test of this project and identity, started unless it has been. None in a worker, or after a pass."""
    key = _subject(target, credentials)
    if key in _passed or not lifecycle.is_main_process():
        return None
    if key not in _started:
        _started[key] = SelfTest(target, credentials)
    return _started[key]


def running() -> list[SelfTest]:
    return [test for test in _started.values() if test.pid == os.getpid()]


def has_failed() -> bool:
    return any(test.finding is not None and test.finding.status == "fail" for test in _started.values())
