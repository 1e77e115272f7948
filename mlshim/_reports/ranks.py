"""What is said of a rank that waits for another, and of the one that it waits for."""

from __future__ import annotations

import dataclasses

from mlshim._reports.report import Report

WAITING = "collective-wait"
MISSED = "missed-collective"
_SAME_COLLECTIVES = "Have every rank call the same collectives in the same order, on the same number of batches."


def mark_waiting(report: Report) -> None:
    report.known_cause, report.echo = WAITING, True
    report.cause = "this rank is waiting for another in a collective"
    report.fix = f"Look at the rank that is not in one. {_SAME_COLLECTIVES}"


def is_waiting(report: Report) -> bool:
    return report.known_cause in (WAITING, "collective-timeout")


def is_withdrawn(report: Report) -> bool:
    """One slow rank is no fault, and nothing tells it from a stuck one until it arrives."""
    return report.outcome == "recovered" and report.known_cause in (WAITING, MISSED)


def as_missing_the_collective(report: Report, *, suspended: bool = False) -> Report:
    fix = f"Find out what it was doing instead. {_SAME_COLLECTIVES} If it is only slow, raise the timeout."
    return dataclasses.replace(
        report,
        kind="hang",
        summary="It has not reached the collective that other ranks wait in"
        if report.outcome == "running"
        else "It never reached the collective that other ranks waited in",
        cause="its process is suspended, as by SIGSTOP or a debugger" if suspended else None,
        known_cause=MISSED,
        fix="Send it SIGCONT, or leave the debugger." if suspended else fix,
    )


def silence(echo: Report, task: str, rank: int) -> Report:
    """Stands for a rank that left nothing, where every report is an echo."""
    fate = "never reached the collective" if is_waiting(echo) else "ended early, crashed or was killed"
    return dataclasses.replace(
        Report("silence", "No report, while other ranks lost a peer", f"it {fate}", task=task, name="", rank=rank),
        fix="Read that rank's output. Started through `mlshim run`, a rank is reported however it ends, unless it "
        "exits with status 0 or its whole machine goes.",
        known_cause=MISSED if is_waiting(echo) else echo.known_cause,
        time=0,
        world_size=echo.world_size,
    )
