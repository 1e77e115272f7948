"""What `submit` and `explain` both show of a job: its log as it comes, on stderr, and how it ended."""

from __future__ import annotations

import json
import sys
import time
from collections.abc import Sequence

from mlshim._core.errors import UserError
from mlshim._core.secrets import redact
from mlshim._core.text import printable
from mlshim._jobspec import outcome
from mlshim._jobspec.service import Json, Refused, RemoteJob, Service, Unanswered, seconds
from mlshim._reports import output
from mlshim._reports.verdict import Verdict
from mlshim._reports.verdict import as_json as verdict_as_json

_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 5.0  # A project may list its logs 60 times a minute.
_LAST_ENTRIES_SECONDS = 6.0  # A log's end reaches Cloud Logging after the job has ended.
_OVERLAP_SECONDS = 30.0  # An entry may be listed later than one that was received after it.
_LAST_LINES = 10
_GCLOUD_GROUPS = {"customJobs": "custom-jobs", "hyperparameterTuningJobs": "hp-tuning-jobs"}


def say(text: str) -> None:
    print(redact(printable(text)), file=sys.stderr, flush=True)


def how_to_return(job: RemoteJob) -> str:
    lines = [f"Follow it: mlshim explain {job.name} --follow"]
    if group := _GCLOUD_GROUPS.get(job.part("kind")):
        lines.append(f"Cancel it: gcloud ai {group} cancel {job.name}")
    return "\n".join(lines)


def explain(name: str, *, follows: bool) -> tuple[RemoteJob, Verdict, str]:
    """The job, the verdict on it, and the text that goes below the verdict."""
    service = Service()
    job = service.get(name)
    job = follow(service, job) if follows else job
    verdict, entries = outcome.judge(service, job)
    return job, verdict, ending(job, verdict, () if follows else entries)


def as_json(job: RemoteJob, verdict: Verdict) -> str:
    facts = {"name": job.name, "state": job.state, "error": redact(job.error) or None, "job_dir": job.job_dir}
    return json.dumps({**json.loads(verdict_as_json(verdict)), "job": facts}, indent=2) + "\n"


def follow(service: Service, job: RemoteJob) -> RemoteJob:
    """Until the job has ended. Whatever stops this leaves the job running."""
    try:
        return _Follower(service, job).run()
    except (KeyboardInterrupt, UserError):
        say(f"\nmlshim: no longer following the job, which goes on.\n{how_to_return(job)}")
        raise


class _Follower:
    def __init__(self, service: Service, job: RemoteJob) -> None:
        self._service, self._job = service, job
        self._seen: dict[tuple[str, str], float] = {}
        self._newest = 0.0
        self._troubles: dict[str, str] = {}

    def run(self) -> RemoteJob:
        pause, shown = _FIRST_PAUSE, None
        while not self._job.has_ended:
            if (now := status(self._job)) != shown:
                say(f"mlshim: {(shown := now)}")
            self._show_log()
            time.sleep(pause)
            pause = min(pause * 1.5, _LONGEST_PAUSE)
            try:
                self._job = self._service.get(self._job.name)
                self._troubles.pop("state", None)
            except (Unanswered, Refused) as error:
                if isinstance(error, Refused) and error.status != 429:
                    raise
                self._note("state", f"cannot get the job's state, and will keep trying: {error.cause}")
        self._show_log()
        age = time.time() - (self._job.time("endTime") or time.time())
        if age < _LAST_ENTRIES_SECONDS and "log" not in self._troubles:
            time.sleep(_LAST_ENTRIES_SECONDS - max(age, 0))
            self._show_log()
        return self._job

    def _note(self, subject: str, trouble: str) -> None:
        if self._troubles.get(subject) != trouble:
            self._troubles[subject] = trouble
            say(f"mlshim: {trouble}")

    def _show_log(self) -> None:
        start = self._newest - _OVERLAP_SECONDS
        self._seen = {key: received for key, received in self._seen.items() if received >= start - 1}
        newest = self._newest
        try:
            for entry in self._service.entries(self._job, received_from=start):
                if (key := (entry["timestamp"], entry.get("insertId", ""))) not in self._seen:
                    self._seen[key] = seconds(entry.get("receiveTimestamp") or entry["timestamp"])
                    newest = max(newest, self._seen[key])
                    say(_line(entry))
        except UserError as error:
            self._note("log", f"cannot read the job's log, and will keep trying: {error}")
        else:
            self._newest = newest  # Only now: the pages that were not read may hold entries that came earlier.
            self._troubles.pop("log", None)


def _line(entry: Json) -> str:
    fields = entry.get("jsonPayload") or {}
    text = entry.get("textPayload", fields.get("message"))
    text = json.dumps(fields or entry.get("protoPayload") or {}) if text is None else str(text)
    if output.LOG_FIELD in fields:  # The whole report is in the log once more, from stderr.
        text = text.partition("\n")[0]
    task = entry.get("resource", {}).get("labels", {}).get("task_name", "job")
    # Hidden first, since a secret of several lines is not recognised once each has a prefix.
    return "\n".join(f"[{task}] {line}" for line in redact(printable(text)).rstrip("\n").split("\n"))


def status(job: RemoteJob) -> str:
    start, end = job.time("startTime"), job.time("endTime")
    minutes, rest = divmod(round(end - start), 60) if start and end else (0, 0)
    lasted = f" after {f'{minutes} min ' if minutes else ''}{rest} s" if start and end else ""
    text = f"Job {job.part('id')} {'ended as' if job.has_ended else 'is'} {job.state}{lasted}."
    return text + (f" The service says: {job.error[:2000]}" if job.error and job.state != "CANCELLED" else "")


def ending(job: RemoteJob, verdict: Verdict, entries: Sequence[Json]) -> str:
    """What follows the verdict."""
    lines = [_line(entry) for entry in entries[-_LAST_LINES:]] if not verdict.known_cause else []
    blocks = ["\n".join(["The end of its log:", *lines])] if lines and job.state != "CANCELLED" else []
    blocks.append(status(job) + (f"\nJob dir: {job.job_dir}" if job.job_dir else ""))
    return redact(printable("\n\n".join(blocks)))
