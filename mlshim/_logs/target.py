"""Where a handler's entries go, and the labels that they all carry."""

from __future__ import annotations

import json
import re
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from mlshim import job
from mlshim._core import identity, settings
from mlshim._logs.values import clean_field, clean_text

DEFAULT_NAME = "python"
# The service allows 64 labels, and counts them towards the size of each entry.
_MOST_LABELS = 60
_MOST_LABEL_BYTES = 32_000


class Target(NamedTuple):
    """Plain data, so that another process can finish the delivery."""

    name: str
    project: str | None
    """None stands for the credentials' own project."""
    job_id: str
    task: str
    attempt: str
    labels: dict[str, str]
    own_dir: str | None

    def key(self) -> str:
        """The same in every process of a task that logs to the same place."""
        # A worker's command line need not repeat --job-dir.
        described = json.dumps([self._replace(own_dir=None), str(endpoint())], sort_keys=True)
        return f"{zlib.crc32(described.encode()):08x}"

    def request(self, project: str) -> dict[str, Any]:
        """An entries:write request, less its entries."""
        resource = {"project_id": project, "job_id": self.job_id, "task_name": self.task}
        return {
            "logName": f"projects/{project}/logs/{self.name.replace('/', '%2F')}",
            "resource": {"type": "ml_job", "labels": resource},
            "labels": self.labels,
            "partialSuccess": True,
        }


def endpoint() -> str | ValueError | None:
    """A bad setting is returned, to become the verdict: logs are not worth the job."""
    try:
        return settings.logging_endpoint()
    except ValueError as exc:
        return exc


def current(name: str | None = None, project: str | None = None, labels: Mapping[str, Any] | None = None) -> Target:
    """This task's target. Raises for arguments that would make the service refuse every entry."""
    if name is not None and not (isinstance(name, str) and re.fullmatch(r"[A-Za-z0-9/_.-]{1,511}", name)):
        raise ValueError(f"name={name!r} is not a log name: use 1 to 511 letters, digits and the signs / _ - .")
    if project is not None and not re.fullmatch(r"[\w.:-]+", str(project), re.ASCII):
        raise ValueError(f"project={project!r} is not a project: give its ID or number, such as 'my-project'")
    if labels is not None and not isinstance(labels, Mapping):
        raise TypeError(f"labels must be a dict such as {{'model': 'rnn'}}, not {type(labels).__name__}")
    cleaned = {clean_text(str(key), 512): clean_field(str(key), str(value)) for key, value in (labels or {}).items()}
    if len(cleaned) > _MOST_LABELS or len(json.dumps(cleaned)) > _MOST_LABEL_BYTES:
        raise ValueError(
            f"labels are limited to {_MOST_LABELS}, and to {_MOST_LABEL_BYTES} bytes in all: pass the rest as `extra`"
        )
    this = job.current_job()
    if this.trial:
        cleaned.setdefault("ml.googleapis.com/trial_id", clean_text(this.trial, 512))
    return Target(
        name=name or DEFAULT_NAME,
        project=this.project if project is None else str(project),
        job_id=this.id or "local",
        task=identity.current().task,
        attempt=identity.current().name,
        labels=cleaned,
        own_dir=identity.own_dir(),
    )
