"""A report and a verdict as text for people."""

from __future__ import annotations

import dataclasses
import itertools
import re
import textwrap
import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from mlshim._core import memory
from mlshim._core.secrets import redact
from mlshim._core.text import printable
from mlshim._reports import statuses
from mlshim._reports.report import Report

if TYPE_CHECKING:  # A trainer that only writes a report is spared the readers.
    from mlshim._reports.history import Process
    from mlshim._reports.log_reports import Exit
    from mlshim._reports.verdict import Event, Verdict

_MOST_LOGS = 20
_FEWEST_ALIKE = 3
_ALIKE = 100  # Characters, since a long cause is stored cut short.
_VERBS = {
    "failure": "failed",
    "echo": "failed, as an echo",
    "finding": "went on, with a finding",
    "earlier": "had trouble in an earlier attempt",
}


def timestamp(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(seconds))


def report_text(report: Report) -> str:
    facts = [f"task {report.task}"] if report.task else []
    facts += [] if report.rank is None else [f"rank {report.rank}"]
    facts += [timestamp(report.time)] if report.time else []
    if report.status is not None:
        facts.append(f"signal {-report.status}" if report.status < 0 else f"exit status {report.status}")
    if report.peak_memory:
        facts.append(f"peak memory {memory.size(report.peak_memory)}")
    sections = [(each["title"], each["text"]) for each in report.stacks]
    sections += [("Child processes", "\n".join(report.children)), ("Last output", "\n".join(report.output))]
    blocks = ["\n".join([f"mlshim: {report.headline}", *_advice(report), *report.notes])]
    blocks += [f"{title}:\n  " + text.replace("\n", "\n  ") for title, text in sections if text]
    blocks.append(", ".join(facts) + "\n" + ", ".join(f"{name} {number}" for name, number in report.versions.items()))
    return "\n\n".join(blocks).rstrip() + "\n"


def without_reports(output: str) -> str:
    """A process's output, less what `report_text` gave it to print."""
    return re.sub(r"(?m)^mlshim: .*\n(?:(?!mlshim: ).*\n)*?task [^,\s]+(?:, rank \d+)?, \d{4}-.*\n.*", "", output)


def _advice(report: Report) -> list[str]:
    return [f"{label}: {text}" for label, text in (("Fix", report.fix), ("Where", report.where)) if text]


def verdict_text(verdict: Verdict, *, colour: bool = False, brief: bool = False) -> str:
    """Empty if the verdict holds nothing at all. A `brief` one lacks the reports and the saved logs."""

    def heading(text: str) -> str:
        return f"\x1b[1m{_safe(text)}\x1b[0m" if colour else _safe(text)

    groups = alike(verdict.events)
    first, culprits = verdict.first, _culprits(groups)
    blocks = ["\n".join(_overview(verdict, groups, culprits, heading))]
    blocks += ["\n".join(_advice(first.report))] if first else []
    blocks += [_exit(each, heading, advise=not verdict.known_cause) for each in verdict.exits]
    blocks += [statuses.NO_LOG] if verdict.failed and not verdict.processes else []
    if brief:
        return "\n\n".join(filter(None, blocks))
    shown: dict[str, list[str]] = {}
    for event, *_ in groups:
        # The overview has all that a log or a silence can say.
        if (event.report.name or event.report.stacks) and not _points_at(event, culprits):
            report = event.report
            if first and event.standing == "echo" and _shares_output(event, first):
                report = dataclasses.replace(report, output=[])
            who = f"{event.process}{', in an earlier attempt' * (event.standing == 'earlier')}".removeprefix(", ")
            shown.setdefault(who, []).append(_safe(report_text(report)).rstrip())
    logged = sorted(
        (each for each in verdict.processes if any((each.log.count, each.log.findings))),
        key=lambda each: str(each) not in shown,
    )
    for process in logged[:_MOST_LOGS]:
        shown.setdefault(str(process), []).extend(map(_safe, _saved_log(process)))
    for who, texts in shown.items():
        blocks += [heading(f"== {who} ==") if who else "", *dict.fromkeys(texts)]
    if len(logged) > _MOST_LOGS:
        blocks.append(f"The saved logs of {len(logged) - _MOST_LOGS} more processes are not shown.")
    blocks += [_safe(f"Could not read {problem}") for problem in verdict.unreadable]
    return "\n\n".join(filter(None, blocks))


def _culprits(groups: list[list[Event]]) -> set[str]:
    """How an echo would begin to name each fault that has a report of its own."""
    faults = (event for group in groups for event in group if not event.report.echo)
    return {f"{str(each.process).rpartition(', ')[2]} failed first: {each.report.headline}"[:_ALIKE] for each in faults}


def _points_at(event: Event, culprits: set[str]) -> bool:
    """Whether it is an ending, such as a launcher's, that only repeats one of these."""
    return event.report.echo and (event.report.cause or "")[:_ALIKE] in culprits


def _shares_output(event: Event, first: Event) -> bool:
    """The ranks of one machine do."""
    ours, theirs = event.process, first.process
    same_machine = (ours.trial, ours.identity.task) == (theirs.trial, theirs.identity.task)
    return same_machine and first.standing == "failure" and bool(first.report.output)


def _safe(text: str) -> str:
    return redact(printable(text))


def alike(events: Iterable[Event]) -> list[list[Event]]:
    """Hundreds of ranks may tell one story, and the first of them can speak for the rest."""
    groups: dict[object, list[Event]] = {}
    for event in events:
        where = None if event.standing == "echo" else event.report.where
        story = (event.process.trial, event.standing, re.sub(r"\d+", "", event.report.headline), where)
        groups.setdefault(id(event) if event.process.identity.rank is None else story, []).append(event)
    return [
        part for group in groups.values() for part in ([group] if len(group) >= _FEWEST_ALIKE else [[e] for e in group])
    ]


def named(processes: list[Process]) -> str:
    """As "ranks 0, 2-511", or by name where they are not all ranks."""
    ranks = sorted({each.identity.rank for each in processes if each.identity.rank is not None})
    if len(ranks) < max(len(set(map(str, processes))), 2):
        return ", ".join(dict.fromkeys(map(str, processes)))
    runs = ([rank for _, rank in run] for _, run in itertools.groupby(enumerate(ranks), lambda at: at[1] - at[0]))
    return "ranks " + ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def _overview(
    verdict: Verdict, groups: list[list[Event]], culprits: set[str], heading: Callable[[str], str]
) -> list[str]:
    lines = []
    if verdict.first is None and any(event.standing == "earlier" for event in verdict.events):
        lines.append("The latest attempt left no report of a failure.")
    told: set[str] = set()
    for group in groups:
        event, report = group[0], group[0].report
        if event.standing == "passed":
            continue
        told.update(str(each.process) for each in group)
        if _points_at(event, culprits):
            report = dataclasses.replace(report, summary=report.brief, cause=None, where=None)
        is_first = event is verdict.first and event.standing == "failure" and report.kind != "silence"
        who = str(event.process) if is_first else named([each.process for each in group])
        if not who:
            lines.append(f"{heading('Likely cause' if event is verdict.first else 'Also')}: {report.headline}")
            continue
        if report.kind == "silence":
            facts = [heading(f"{who} is a suspect" if len(group) == 1 else f"{who} are the suspects")]
        else:
            facts = [heading(f"{who} {'failed first' if is_first else _VERBS[event.standing]}")]
        facts += [f"at {timestamp(report.time)}"] if report.time else []
        facts += [f"in {report.where.partition(', in ')[0]}"] if report.where else []
        lines.append(f"{', '.join(facts)}: {report.headline}")
        if is_first and len(group) > 1:
            lines.append(f"{heading(named([each.process for each in group[1:]]))} failed in the same way.")
    if quiet := [each for each in verdict.processes if str(each) not in told]:
        lines.append(f"{heading(named(quiet))} left no report of a failure.")
    return lines


def _exit(ended: Exit, heading: Callable[[str], str], *, advise: bool) -> str:
    lines = [f"{heading(ended.subject)}: {ended.meaning}."]
    if ended.fix and (advise or ended.out_of_memory):
        lines.append(f"Fix: {ended.fix}")
    if not ended.out_of_memory:
        status = statuses.decode(ended.status)
        lines.append(status.retried)
        if advise and status.signal:
            lines.append("Started through `mlshim run`, a job leaves a report for `mlshim explain JOB_DIR` to read.")
    return "\n".join(lines)


def _saved_log(process: Process) -> list[str]:
    log = process.log
    lines = textwrap.indent("\n".join(f"{each.timestamp} {each.severity} {each.message}" for each in log.last), "  ")
    return [
        *log.findings,
        *([f"Saved log, the last {len(log.last)} of {log.count} entries:\n{lines}"] if lines else []),
    ]
