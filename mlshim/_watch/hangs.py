"""When a stall is reported, reported again or ended. Shared by the watchdog thread and the parent."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from mlshim._reports.report import Report


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s" if seconds >= 1 else f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def interval(warn_after: float, abort_after: float | None, longest: float) -> float:
    """Seconds between looks: several within the nearest limit."""
    return max(0.05, min(longest, min(warn_after, abort_after or warn_after) / 5))


class Alarm:
    """Follows one stall after another. Each has one report, which later ones about it replace."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._stalls = 0
        self._last: Report | None = None
        self._reported_at = 0.0

    def due(self, stalled: float, warn_after: float, abort_after: float | None) -> Literal["warn", "abort"] | None:
        if abort_after is not None and stalled >= abort_after:
            return "abort"
        # Backing off keeps a weekend's hang to a handful of reports.
        return "warn" if stalled >= max(warn_after, 3 * self._reported_at) else None

    def record(self, report: Report, stalled: float, abort_after: float | None) -> Report:
        """Complete a report about the present stall."""
        if self._last is None:
            self._stalls += 1
        else:
            report.time = self._last.time
        report.name += f".{self._label}-{self._stalls}"
        self._last, self._reported_at = dataclasses.replace(report, notes=list(report.notes)), stalled
        if abort_after is not None and stalled >= abort_after:
            report.status = 1
            report.notes.append("mlshim ended the job with status 1, which the service does not retry.")
        else:
            report.outcome = "running"
            report.notes.append(
                "The job is still running. Set MLSHIM_HANG_ABORT to a number of seconds to have such a job ended."
                if abort_after is None
                else f"The job is still running, and will be ended once it has stalled for {duration(abort_after)}."
            )
        return report

    def recovered(self, stalled: float) -> Report | None:
        """The report to store in place of the last one, if its stall is over."""
        if self._last is None or stalled >= self._reported_at:
            return None
        report, self._last, self._reported_at = self._last, None, 0.0
        report.outcome = "recovered"
        report.notes.append("The job went on after this.")
        return report
