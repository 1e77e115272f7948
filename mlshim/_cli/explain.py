"""`mlshim explain`."""

from __future__ import annotations

import os
import re
import sys

from mlshim._cli.main import command_parser, use_colour
from mlshim._core.errors import UserError
from mlshim._core.secrets import redact
from mlshim._core.urls import is_remote
from mlshim._reports import statuses
from mlshim._reports.log_reports import Exit, is_status
from mlshim._reports.text import verdict_text
from mlshim._reports.verdict import Verdict, of_job_dir, of_log

_DESCRIPTION = """\
Say why a job ended, and what to do about it. WHAT is one of:

  an exit status    250, -9 or SIGSEGV
  an error message  the service's "The replica master 0 exited with..." text, or - to read it from stdin
  a job dir         every task's reports and saved logs are read, and the task that failed first is on top"""


def main(argv: list[str]) -> int:
    parser = command_parser(
        "explain",
        _DESCRIPTION,
        usage="mlshim explain [-h] WHAT",
        examples=[
            "mlshim explain 250",
            'mlshim explain "The replica master 0 exited with a non-zero status of 245."',
            "mlshim explain gs://my-bucket/job",
        ],
    )
    # A message pasted without quotes arrives as many words, and some may look like options.
    if not argv or argv[0].startswith("--") or argv[0] == "-h":
        parser.parse_args(argv[:1] if argv[:1] != ["--"] else [])
        argv = argv[1:]
    what = (sys.stdin.read() if argv == ["-"] else " ".join(argv)).strip()
    if not what:
        raise UserError("give an exit status, the service's error message or a job dir, as in `mlshim explain 250`")
    print(verdict_text(_judge(what), colour=use_colour()) or _nothing_in(what))
    return 0


def _nothing_in(directory: str) -> str:
    return (
        f"No reports or saved logs in {redact(directory)}.\n"
        "Either nothing went wrong, or the job had another job dir, or it died in a way that only a parent can "
        "report: start it through `mlshim run`."
    )


def _judge(what: str) -> Verdict:
    if re.fullmatch(r"[-+]?[0-9]{1,9}", what):
        if not is_status(int(what)):
            raise UserError(f"{what} is not an exit status: they go from 0 to 255, or down to -64 for a signal")
        return Verdict(exits=[Exit(int(what))])
    if number := statuses.signal_number(what):
        return Verdict(exits=[Exit(-number)])
    if is_remote(what) or os.path.isdir(what):
        return _job_dir(what)
    if (verdict := of_log(what)).events or verdict.exits:
        return verdict
    if os.path.isfile(what):
        raise UserError(f"{what} is a file: give the job dir, or send a log through `mlshim explain - < FILE`")
    if re.fullmatch(r"\S*/model/?", what):  # Vertex AI's job dir, which a failed job may never have made.
        return _job_dir(what)
    if len(what.split()) == 1:
        raise UserError(f"{what!r} is not an exit status or a folder: a job dir in a bucket starts with gs://")
    raise UserError("that text holds no exit status and no known cause: paste the whole message, or give the job dir")


def _job_dir(directory: str) -> Verdict:
    try:
        return of_job_dir(directory)
    except (OSError, ValueError) as exc:
        raise UserError(f"cannot read {directory}: {getattr(exc, 'strerror', None) or exc}") from exc
