"""Gathers the findings of a run, and says in the end what they come to."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from typing import NamedTuple

from mlshim._core.secrets import redact
from mlshim._core.text import encodable
from mlshim._rehearsal import judge_cloud, judge_code, judge_ending, judge_flags, judge_paths, judge_tuning
from mlshim._rehearsal.evidence import Evidence
from mlshim.findings import Finding, as_text

PASSED, FAULTY, UNDECIDED = 0, 1, 3
_ORDER = ("ok", "skip", "warn", "fail")
_MOST_OBJECTS = 30


class Outcome(NamedTuple):
    report: str
    status: int
    """The exit status: PASSED, FAULTY or UNDECIDED."""
    interrupted: bool = False


def judge(evidence: Evidence, before: Sequence[Finding], *, preempted: bool, logs_writer: bool) -> list[Finding]:
    """`before` holds what was found ahead of the run. The order matters: the first to explain a failure wins."""
    found = [*before, *judge_flags.findings(evidence), *judge_paths.findings(evidence)]
    found += judge_cloud.findings(evidence)
    found += [] if logs_writer else [judge_cloud.without_logs_writer(evidence)]
    found += judge_cloud.preemption(evidence) if preempted else []
    found += judge_ending.findings(evidence, tuple(found))
    found += judge_tuning.findings(evidence)
    found += judge_code.unused_left_out(evidence.spec, evidence.stage.code)
    # What reading the code made a warning, running it may have made a fault.
    faults = {(finding.check, finding.cause) for finding in found if not finding}
    return [each for each in dict.fromkeys(found) if each.status != "warn" or (each.check, each.cause) not in faults]


def conclude(findings: Sequence[Finding], evidence: Evidence | None, *, colour: bool) -> Outcome:
    """Without `evidence`, the trainer never started."""
    blocks = [as_text(sorted(findings, key=lambda finding: _ORDER.index(finding.status)), colour=colour)]
    if evidence:
        blocks += filter(None, [_objects(evidence), _with_mlshim_run(evidence)])
    faults, warnings = (sum(each.status == status for each in findings) for status in ("fail", "warn"))
    also = f", and {_counted(warnings, 'warning')}" if warnings else ""
    if faults:
        verdict, status = f"not ready to submit: {_counted(faults, 'fault')}{also}", FAULTY
    elif evidence and evidence.last.ending == "finished":
        verdict, status = f"ready to submit: no fault found{also}", PASSED
    else:
        verdict, status = (
            f"undecided: no fault found{also}, but the rehearsal could not run the job to its end",
            UNDECIDED,
        )
    text = "\n\n".join([*blocks, f"Verdict: {verdict}."])
    return Outcome(encodable(text), status, bool(evidence and evidence.last.ending == "interrupted"))


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _objects(evidence: Evidence) -> str:
    urls = evidence.stored
    lines = [f"{len(evidence.buckets.cloud.get(url)):>13,} B  {redact(url)}" for url in urls[:_MOST_OBJECTS]]
    lines += [f"{'':17}and {len(urls) - _MOST_OBJECTS} more"] * (len(urls) > _MOST_OBJECTS)
    return "\n".join([f"Objects written: {len(urls) or 'none'}", *lines])


def _with_mlshim_run(evidence: Evidence) -> str | None:
    spec = evidence.spec
    if not evidence.curable:
        return None
    module = shlex.quote(spec.primary.module or "")
    if not spec.primary.module:
        change = "mlshim installed in the image, and `mlshim run` in front of the command"
    elif spec.service == "ai-platform":
        change = f"--packages MLSHIM_WHEEL --module-name mlshim -- run -m {module} ARGS"
    else:
        packages = "extra-packages=MLSHIM_WHEEL" if spec.local_package else "--python-package-uris=MLSHIM_WHEEL,..."
        change = f"python-module=mlshim {packages} --args=run,-m,{module},ARGS"
    cured = "\n".join(f"  - {redact(detail)}" for detail in dict.fromkeys(each.detail for each in evidence.curable))
    return (
        f"`mlshim run` would fix this with no change to the trainer:\n{cured}\n"
        f"Submit it on Python 3.10 or later with: {change}"
    )
