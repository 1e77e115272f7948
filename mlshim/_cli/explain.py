"""`mlshim explain`."""

from __future__ import annotations

import os
import re
import sys
import textwrap

from mlshim._cli.main import command_parser, use_colour
from mlshim._core.errors import UserError
from mlshim._core.secrets import redact
from mlshim._core.urls import is_remote
from mlshim._reports import causes as _causes
from mlshim._reports import history as _history
from mlshim._reports import output, statuses
from mlshim._reports import report as _report

_DESCRIPTION = """\
Say why a job ended, and what to do about it. WHAT is one of:

  an exit status    250, -9 or SIGSEGV
  an error message  the service's "The replica master 0 exited with..." text, or - to read it from stdin
  a job dir         every task's reports and saved logs are read, and the task that failed first is on top"""

_EXIT = re.compile(
    r"(?:replica (?P<task>[\w-]+(?: \d+)?) )?(?P<memory>ran out.of.memory and )?"
    r"exited with (?:a )?(?:non-zero )?(?:exit )?(?:status|code)(?: of)?:? (?P<status>-?\d{1,9})"
)
_LOG_LINES = 10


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
    print(redact("\n\n".join(_explain(what))))
    return 0


def _heading(text: str) -> str:
    return f"\x1b[1m{text}\x1b[0m" if use_colour() else text


def _explain(what: str) -> list[str]:
    if re.fullmatch(r"[-+]?[0-9]{1,9}", what):
        return [_status(int(what))]
    if number := statuses.signal_number(what):
        return [_status(-number)]
    if is_remote(what) or os.path.isdir(what):
        return _job_dir(what)
    if blocks := _message(what):
        return blocks
    if os.path.isfile(what):
        raise UserError(f"{what} is a file: give the job dir, or send a log through `mlshim explain - < FILE`")
    if re.fullmatch(r"\S*/model/?", what):  # Vertex AI's job dir, which a failed job may never have made.
        return _job_dir(what)
    if len(what.split()) == 1:
        raise UserError(f"{what!r} is not an exit status or a folder: a job dir in a bucket starts with gs://")
    raise UserError("that text holds no exit status and no known cause: paste the whole message, or give the job dir")


def _status(code: int, who: str = "Exit status", *, advise: bool = True) -> str:
    if not -64 <= code <= 255:
        raise UserError(f"{code} is not an exit status: they go from 0 to 255, or down to -64 for a signal")
    status = statuses.decode(code)
    lines = [_heading(f"{who} {code}" + (f" is {status.signal}" if status.signal else "")) + f": {status.meaning}."]
    if advise and status.fix:
        lines.append(f"Fix: {status.fix}")
    lines.append(status.retried)
    if advise and status.signal:
        lines.append("Started through `mlshim run`, a job leaves a report for `mlshim explain JOB_DIR` to read.")
    return "\n".join(lines)


def _message(text: str) -> list[str]:
    # gcloud prints the message as one quoted string, with its line breaks spelled out.
    causes = _causes.diagnose(text.replace("\\n", "\n"))
    blocks = [f"{_heading('Likely cause')}: {cause.detail}.\nFix: {cause.fix}" for cause in causes]
    for found in _EXIT.finditer(text):
        who = f"Replica {found['task']}: exit status" if found["task"] else "Exit status"
        if found["memory"]:
            said = _heading(f"{who} {found['status']}")
            blocks.append(f"{said}: the service says that it ran out of memory.\nFix: {statuses.LESS_MEMORY}")
        else:
            blocks.append(_status(int(found["status"]), who, advise=not causes))
    return list(dict.fromkeys(blocks))


def _job_dir(directory: str) -> list[str]:
    try:
        history = _history.read(directory)
    except (OSError, ValueError) as exc:
        raise UserError(f"cannot read {directory}: {getattr(exc, 'strerror', None) or exc}") from exc
    if not history.tasks and not history.unreadable:
        return [
            f"No reports or saved logs in {directory}.\n"
            "Either nothing went wrong, or the job had another job dir, or it died in a way that only a parent can "
            "report: start it through `mlshim run`."
        ]
    blocks = [_overview(history.tasks)] if history.tasks else []
    for task in history.tasks:
        blocks.append(_heading(f"== {task.name} =="))
        blocks.extend(_report.as_text(report).rstrip() for report in task.reports)
        blocks.extend(_saved_log(task))
    return blocks + [f"Could not read {problem}" for problem in history.unreadable]


def _overview(tasks: list[_history.Task]) -> str:
    lines = []
    for task in tasks:
        if failure := task.failure:
            verb = "failed first" if task is tasks[0] else "failed"
            lines.append(f"{_heading(f'{task.name} {verb}')}, at {_report.timestamp(failure.time)}: {failure.headline}")
        else:
            lines.append(f"{_heading(task.name)} left no report of a failure.")
    return "\n".join(lines)


def _saved_log(task: _history.Task) -> list[str]:
    blocks = list(dict.fromkeys(entry["message"] for entry in task.entries if "finding" in entry["jsonPayload"]))
    own = ("finding", output.LOG_FIELD)
    entries = [entry for entry in task.entries if not any(key in entry["jsonPayload"] for key in own)]
    if entries:
        last = entries[-_LOG_LINES:]
        lines = "\n".join(f"{each.get('timestamp', '')} {each.get('severity', '')} {each['message']}" for each in last)
        blocks.append(f"Saved log, the last {len(last)} of {len(entries)} entries:\n{textwrap.indent(lines, '  ')}")
    if task.failure is None:
        errors = "\n".join(str(each["message"]) for each in entries if each.get("severity") in ("ERROR", "CRITICAL"))
        blocks += [f"The log shows that {cause.detail}.\nFix: {cause.fix}" for cause in _causes.diagnose(errors)]
    return blocks
