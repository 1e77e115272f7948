"""A job's one verdict, over its machines, ranks and attempts. Text, JSON and HTML all render this value."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import IO, Any, Literal

from mlshim._core.identity import Identity
from mlshim._core.secrets import redact
from mlshim._core.text import printable
from mlshim._reports import causes, history, log_files, log_reports, ranks
from mlshim._reports.history import Process
from mlshim._reports.log_reports import Exit
from mlshim._reports.report import Report, as_dict, cleaned

VERSION = 1
_MOST_RANKS = 2**12
_ANOTHER_RUN = 3600.0  # No replica of a job starts this long after another has failed.

Standing = Literal["failure", "echo", "finding", "earlier", "passed"]
_STANDINGS = ("failure", "echo", "finding", "earlier", "passed")


@dataclass(frozen=True)
class Event:
    """A report, and what it counts for."""

    process: Process
    report: Report
    standing: Standing
    """A "failure" of its own, an "echo" of another's, or a "finding" that stopped nothing.

    Or it is over: it belongs to an "earlier" attempt, or is a stall that "passed".
    """


@dataclass(frozen=True)
class Verdict:
    events: Sequence[Event] = ()
    """The first cause first."""
    processes: Sequence[Process] = ()
    """Healthy ones too, if they left any file."""
    exits: Sequence[Exit] = ()
    """The statuses that the service's messages give."""
    unreadable: Sequence[str] = ()

    @property
    def first(self) -> Event | None:
        """What went wrong, or None if the latest attempt left no sign of anything."""
        return next((event for event in self.events[:1] if event.standing not in ("earlier", "passed")), None)

    @property
    def failed(self) -> bool:
        ended_badly = any(each.status or each.out_of_memory for each in self.exits)
        return ended_badly or (self.first is not None and self.first.standing != "finding")

    @property
    def known_cause(self) -> str | None:
        return self.first.report.known_cause if self.first else None

    @property
    def headline(self) -> str:
        if self.first:
            return self.first.report.headline
        return self.exits[0].headline if self.exits else "No failure was reported"

    @property
    def fix(self) -> str | None:
        if self.first:
            return self.first.report.fix
        return self.exits[0].fix if self.exits else None


def of_job_dir(job_dir: str) -> Verdict:
    """Raises OSError, or ValueError for a malformed URL, if the job dir cannot be listed."""
    processes, unreadable = history.read(job_dir)
    return dataclasses.replace(of_processes(processes), unreadable=unreadable)


def of_log(text: str) -> Verdict:
    """From a job's output, or the service's message."""
    return _of_lines(log_files.of_text(text))


def of_entries(entries: Iterable[Mapping[str, Any]]) -> Verdict:
    """From Cloud Logging's entries as its REST API spells them, oldest or newest first."""
    return _of_lines(log_files.of_entries(entries))


def of_file(file: IO[bytes]) -> Verdict:
    """From a log in any of the forms of `log_files`. Raises ValueError for one that cannot be read."""
    log = log_files.of_file(file)
    if not any(line.text.strip() for line in log.lines):
        raise ValueError("it holds no line of a log")
    return _of_lines(log)


def _of_lines(log: log_files.Log) -> Verdict:
    processes, exits = log_reports.read(log.lines)
    unreadable = [f"{log.damaged} of the log's entries, which are damaged or cut short"] if log.damaged else []
    return dataclasses.replace(of_processes(processes), exits=exits, unreadable=unreadable)


def of_processes(processes: Sequence[Process], *, whole_job: bool = True) -> Verdict:
    """Only of a `whole_job` can it be said that a rank has left nothing."""
    trials: dict[str | None, list[Process]] = {}
    for process in processes:
        trials.setdefault(process.trial, []).append(process)
    # Cleaned again, since a stored report may be older than the rules, or not ours at all.
    events = [
        dataclasses.replace(event, report=cleaned(event.report))
        for trial in trials.values()
        for event in _across_ranks(_events(trial), trial if whole_job else None)
    ]
    return Verdict(sorted(events, key=_order), processes)


def _is_echo(report: Report) -> bool:
    return report.echo or report.known_cause == "lost-peer"


def _is_own_fault(report: Report) -> bool:
    if report.kind in ("preempted", "finding", "thread-exception"):
        return False
    return report.outcome != "recovered" and not _is_echo(report)


def _order(event: Event) -> tuple[int, int, float]:
    """By kind first, since a culprit that is slow to exit is heard from after its victims. Then by time."""
    report = event.report
    weight = {"preempted": 1, "thread-exception": 2}.get(report.kind, 0)
    return _STANDINGS.index(event.standing), weight, -report.time if event.standing == "earlier" else report.time


def _start(process: Process) -> float:
    return min([process.identity.started or math.inf, *(report.time for report in process.reports)])


def _events(processes: list[Process]) -> list[Event]:
    """Of one trial. Nothing gives the machines a shared name for an attempt, so the starts of processes tell."""
    timed = sorted((each for each in processes if _start(each) < math.inf), key=_start)
    latest: dict[tuple[str, int, int], Process] = {}
    new_start: dict[str, float] = {}  # By task: when it last began anew, and not merely late.
    new_fault = -math.inf  # When the last process began that both is a restart and failed by itself.
    for process in timed:
        is_restart = process.identity.slot in latest
        has_fault = any(map(_is_own_fault, process.reports))
        latest[process.identity.slot] = process
        if process.identity.started is not None and (is_restart or has_fault):
            new_start[process.identity.task] = _start(process)
        if is_restart and has_fault:
            new_fault = _start(process)
    new_run = max([new_fault, *(_start(each) - _ANOTHER_RUN for each in timed if each.identity.attempt)])

    def standing(process: Process, report: Report) -> Standing:
        over = report.outcome == "ended" and report.time < max(new_start.get(process.identity.task, 0), new_run)
        if report.outcome == "recovered":
            return "passed"
        if over or latest[process.identity.slot] is not process:
            return "earlier"
        return "finding" if report.kind == "finding" else "echo" if _is_echo(report) else "failure"

    events = [Event(each, report, standing(each, report)) for each in timed for report in each.reports]
    if not any(event.standing == "failure" for event in events):
        # The service may restart a failed worker before the others, which it had joined, notice that it was gone.
        since = min((_start(event.process) for event in events if event.standing == "echo"), default=math.inf)
        for position, event in enumerate(events):
            report = event.report
            if (
                event.standing == "earlier"
                and report.time >= since
                and report.outcome == "ended"
                and not _is_echo(report)
            ):
                events[position] = dataclasses.replace(event, standing="failure")
    for process in processes:
        is_latest = latest.get(process.identity.slot, process) is process
        if is_latest and not process.reports and (logged := _logged_cause(process)):
            events.append(Event(process, logged, "finding"))
    return events


def _across_ranks(events: list[Event], processes: list[Process] | None) -> list[Event]:
    """What no process can know alone: why it was stopped, and who is missing."""
    troubles = [
        each.report
        for each in events
        if each.standing in ("failure", "echo")
        and each.report.kind not in ("preempted", "thread-exception")
        and (each.report.outcome == "ended" or ranks.is_waiting(each.report))
    ]
    began = min((report.time for report in troubles), default=math.inf)
    has_culprit = any(each.standing == "failure" and _is_own_fault(each.report) for each in events)
    waited = next((report for report in troubles if ranks.is_waiting(report)), None)

    def judged(event: Event) -> Event:
        report = event.report
        if event.standing != "failure" or report.kind != "preempted" or report.time <= began:
            return event
        if waited and not has_culprit and report.rank is not None and report.stacks:
            return dataclasses.replace(event, report=ranks.as_missing_the_collective(report))
        return dataclasses.replace(event, standing="echo")

    events = list(map(judged, events))
    echo = next((report for report in troubles if report.world_size and report.rank is not None), None)
    if processes is None or echo is None or any(each.standing == "failure" for each in events):
        return events
    heard = {each.report.rank for each in events if each.standing == "echo"}
    known = {process.identity.rank: process for process in sorted(processes, key=_start)}
    for rank in range(min(echo.world_size or 0, _MOST_RANKS)):
        if rank not in heard:
            process = known.get(rank) or Process(Identity("", "", rank), processes[0].trial)
            events.append(Event(process, ranks.silence(waited or echo, process.identity.task, rank), "failure"))
    return events


def _logged_cause(process: Process) -> Report | None:
    """A process may die without a report, and have logged why."""
    report = Report("finding", "Its saved log has an error", time=0, task=process.identity.task, name="", rank=None)
    causes.add_to(report, "\n".join(entry.message for entry in process.log.errors))
    return report if report.known_cause else None


def as_json(verdict: Verdict) -> str:
    def who(process: Process) -> dict[str, Any]:
        own = process.identity
        return {"trial": process.trial, "task": own.task or None, "rank": own.rank, "attempt": own.attempt or None}

    first = verdict.first
    whole = {
        "version": VERSION,
        "failed": verdict.failed,
        "known_cause": verdict.known_cause,
        "headline": verdict.headline,
        "fix": verdict.fix,
        "kind": first and first.report.kind,
        "cause": first and first.report.cause,
        "where": first and first.report.where,
        **(who(first.process) if first else dict.fromkeys(("trial", "task", "rank", "attempt"))),
        "reports": [
            {**as_dict(event.report), **who(event.process), "standing": event.standing} for event in verdict.events
        ],
        "exits": [dataclasses.asdict(each) for each in verdict.exits],
        "unreadable": [redact(printable(problem)) for problem in verdict.unreadable],
    }
    return json.dumps(whole, indent=2) + "\n"
