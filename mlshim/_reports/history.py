"""Reads back what a job's tasks left in its job dir."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

from mlshim import fs
from mlshim._files.opening import gfile_open
from mlshim._logs import saved
from mlshim._reports import report as _report
from mlshim._reports.report import Report


@dataclass
class Task:
    name: str
    reports: list[Report] = field(default_factory=list)
    """Oldest first, over all attempts."""
    entries: list[dict[str, Any]] = field(default_factory=list)
    """Its saved logs, oldest first."""
    survived_until: float = -math.inf
    """The job went on after any preemption before this time."""

    @property
    def failure(self) -> Report | None:
        """Its first failure. A stall that passed is none, and a thread's exception counts only if nothing else does."""
        failures = [report for report in self.reports if report.outcome != "recovered"]
        lasting = [each for each in failures if _is_own_fault(each) or each.time >= self.survived_until]
        return min(lasting, key=_rank, default=None)


@dataclass
class History:
    tasks: list[Task]
    """The one that failed first comes first."""
    unreadable: list[str]


def _is_own_fault(report: Report) -> bool:
    return report.kind != "preempted" and report.known_cause != "lost-peer"


def _fault_after_preemption(task: Task) -> float | None:
    """When a later attempt of a preempted task failed for a reason of its own."""
    preempted: set[str] = set()
    for report in task.reports:
        attempt = ".".join(report.name.split(".")[:2])
        if report.kind == "preempted":
            preempted.add(attempt)
        elif preempted - {attempt} and _is_own_fault(report) and report.outcome == "ended":
            return report.time
    return None


def _rank(report: Report | None) -> tuple[bool, float]:
    return (True, math.inf) if report is None else (report.kind == "thread-exception", report.time)


def _folders(job_dir: str) -> dict[str, str]:
    """Where mlshim's files are, each with a label for its tasks. Raises OSError if the job dir cannot be listed."""
    base = job_dir.rstrip("/")
    above, _, last = base.rpartition("/")
    beside = [f"{above or '.'}/mlshim"] if last == "model" else []  # On Vertex AI, where model/ may never be made.
    for folder in (f"{base}/mlshim", *beside, *([base] if last == "mlshim" else [])):
        if fs.isdir(folder):
            return {folder: ""}
    trials = sorted((name for name in fs.listdir(job_dir) if name.isdecimal()), key=int)
    return {f"{base}/{trial}/mlshim": f"trial {trial}, " for trial in trials if fs.isdir(f"{base}/{trial}/mlshim")}


def read(job_dir: str) -> History:
    tasks: dict[str, Task] = {}
    unreadable = []
    for folder, label in _folders(job_dir).items():
        for name in sorted(fs.listdir(folder)):
            path, task_name = f"{folder}/{name}", label + name.partition(".")[0]
            try:
                if name.endswith(".report.json"):
                    with gfile_open(path, "rb") as file:
                        report = _report.from_json(file.read())
                    tasks.setdefault(task_name, Task(task_name)).reports.append(report)
                elif name.endswith(saved.SUFFIX):
                    entries = saved.read(path)
                    tasks.setdefault(task_name, Task(task_name)).entries.extend(entries)
            except (OSError, ValueError) as exc:
                unreadable.append(f"{path}: {getattr(exc, 'strerror', None) or exc}")
    for task in tasks.values():
        task.reports.sort(key=lambda report: report.time)
        task.entries.sort(key=lambda entry: str(entry.get("timestamp")))
    for label in {name.rpartition(", ")[0] for name in tasks}:
        trial = [task for name, task in tasks.items() if name.rpartition(", ")[0] == label]
        faults = [when for task in trial if (when := _fault_after_preemption(task)) is not None]
        for task in trial:
            task.survived_until = min(faults, default=-math.inf)
    return History(sorted(tasks.values(), key=lambda task: _rank(task.failure)), unreadable)
