"""`mlshim doctor`: every check in one go, side by side, under one deadline."""

from __future__ import annotations

import contextlib
import importlib
import re
import time
from collections import Counter
from collections.abc import Callable

from mlshim import findings
from mlshim._cli import doctor_identity, doctor_machine
from mlshim._cli.main import command_parser, use_colour
from mlshim._core import credentials, identity
from mlshim._core.errors import UserError
from mlshim._core.threads import Background
from mlshim._core.urls import is_remote, parse
from mlshim.findings import Finding

# Leaves room, within the 15 seconds that the manual promises, for Python to start and stop on a busy machine.
SECONDS = 12.0
# A check with a deadline of its own ends this much sooner, to clean up and give its own account.
_MARGIN = 2.5
_DESCRIPTION = """\
Check what a training job depends on: library versions, credentials and project, the job dir,
Cloud Logging, GPU profiling (CUPTI), memory and disk.

Run it on a laptop, or as a job's first step. It writes one log entry, and one small object
that it deletes again. The exit status is 1 if any check fails."""
_EXAMPLES = (
    "mlshim doctor --job-dir gs://my-bucket/run1",
    "mlshim doctor --job-dir gs://my-bucket/run1 --service-account trainer@my-project.iam.gserviceaccount.com",
)


def main(argv: list[str]) -> int:
    parser = command_parser("doctor", _DESCRIPTION, examples=_EXAMPLES)
    parser.add_argument("--job-dir", "--job_dir", metavar="URL", help="the folder to test (default: $AIP_MODEL_DIR)")
    parser.add_argument(
        "--service-account",
        metavar="EMAIL",
        help="test as the job's account, by impersonation; your own rights prove nothing about the job's",
    )
    parser.add_argument("--json", action="store_true", help="print the list of findings as JSON")
    args = parser.parse_args(argv)
    job_dir = identity.job_dir([]) if args.job_dir is None else args.job_dir
    _validate(job_dir, args.service_account)

    found = _examine(job_dir, args.service_account)
    if args.json:
        print(findings.as_json(found))
    else:
        print(f"{findings.as_text(found, colour=use_colour())}\n\n{_summary(found)}")
    return 0 if all(found) else 1


def _validate(job_dir: str | None, account: str | None) -> None:
    if job_dir == "":  # Most likely an unset shell variable, which must not pass as "nothing to test".
        raise UserError("--job-dir is empty: give a folder such as gs://my-bucket/run1")
    if job_dir and is_remote(job_dir):
        try:
            parse(job_dir)
        except OSError as exc:
            raise UserError(f"the job dir {job_dir} cannot be used: {exc.strerror}") from None
    if account is not None and not re.fullmatch(r"[\w.-]+@[\w.-]+\.gserviceaccount\.com", account, re.ASCII):
        raise UserError(f"{account!r} is not a service account: give one such as NAME@PROJECT.iam.gserviceaccount.com")


class _Check:
    """One check, running in the background. Whatever becomes of it, it ends in findings."""

    def __init__(self, name: str, call: Callable[[], list[Finding]], *, needs_network: bool = False) -> None:
        self._name, self._needs_network = name, needs_network
        self._task = Background(call, f"doctor-{name}")

    def findings(self, deadline: float) -> list[Finding]:
        if not self._task.wait(max(0.0, deadline - time.monotonic())):
            fix = "check the network and any proxy" if self._needs_network else "try again when the machine is idle"
            return [Finding(self._name, "fail", f"no answer within {SECONDS:g} s", fix)]
        try:
            return self._task.result()
        except Exception as exc:
            fix = "run `python -m pip check`, and mend the versions that it names"
            return [Finding(self._name, "fail", f"the check could not run ({type(exc).__name__}: {exc})", fix)]


def _examine(job_dir: str | None, account: str | None) -> list[Finding]:
    deadline = time.monotonic() + SECONDS
    versions = _Check("versions", _versions)
    machine = [
        _Check("cupti", lambda: _cupti(SECONDS - _MARGIN)),
        _Check("memory", doctor_machine.check_memory),
        _Check("disk", doctor_machine.check_disk),
    ]
    # Threads that import Google's packages at once can be handed each other's half-run modules. If this import
    # fails, so will the checks that need it, and they will say so.
    with contextlib.suppress(Exception):
        importlib.import_module("mlshim._storage.gcs")
    identity = _Check("credentials", lambda: doctor_identity.sign_in(account), needs_network=True)
    try:
        if account and not all(signed_in := identity.findings(deadline)):
            # Going on as the user would pass checks that the job is going to fail.
            why = f"not tested, since doctor cannot act as {account}"
            cloud = [*signed_in, Finding("job dir", "skip", why), Finding("logging", "skip", why)]
        else:
            services = [
                _Check("job dir", lambda: _job_dir(job_dir, deadline - _MARGIN), needs_network=True),
                _Check("logging", _logging, needs_network=True),
            ]
            cloud = _collect([identity, *services], deadline)
        return [*versions.findings(deadline), *cloud, *_collect(machine, deadline)]
    finally:
        credentials.assume(None)


def _collect(checks: list[_Check], deadline: float) -> list[Finding]:
    return [finding for check in checks for finding in check.findings(deadline)]


# Each of these imports what it needs when it runs, so that a broken library fails one check and not the command.
def _versions() -> list[Finding]:
    from mlshim._jobspec.versions import check_versions

    return check_versions()


def _cupti(seconds: float) -> list[Finding]:
    from mlshim._profiling.check import examine

    return [examine(seconds).finding]


def _logging() -> list[Finding]:
    from mlshim._logs.selftest import check_logging

    return [check_logging()]


def _job_dir(job_dir: str | None, deadline: float) -> list[Finding]:
    if job_dir is None:
        return [Finding("job dir", "skip", "none was given", "pass --job-dir gs://BUCKET/FOLDER to test a bucket")]
    if not is_remote(job_dir):
        return [doctor_machine.check_folder(job_dir)]
    if not parse(job_dir).is_gs:
        return [Finding("job dir", "skip", f"{job_dir} is neither a gs:// nor a local folder")]
    from mlshim._cli.doctor_bucket import check_bucket

    return check_bucket(parse(job_dir).as_folder(), deadline - time.monotonic())


def _summary(found: list[Finding]) -> str:
    counts: Counter[str] = Counter(finding.status for finding in found)
    words = {"fail": "failed", "warn": "warned", "ok": "passed", "skip": "skipped"}
    return ", ".join(f"{counts[status]} {word}" for status, word in words.items() if counts[status])
