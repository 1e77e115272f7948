"""Finds the reader for a gcloud command that submits a job."""

from __future__ import annotations

from collections.abc import Sequence

from mlshim._core.errors import UserError
from mlshim._jobspec import gcloud, legacy, vertex
from mlshim._jobspec.spec import JobSpec
from mlshim.findings import Finding

_COMMANDS = {
    ("ai-platform", "jobs", "submit", "training"): legacy.read,
    ("ml-engine", "jobs", "submit", "training"): legacy.read,
    ("ai", "custom-jobs", "create"): vertex.read,
    ("ai", "hp-tuning-jobs", "create"): vertex.read_tuning,
}


def read(words: Sequence[str]) -> tuple[JobSpec, list[Finding]]:
    """The job that the words after `gcloud` describe, and warnings about them."""
    # gcloud takes its own flags anywhere, also before the command's name.
    names: list[str] = []
    flags: list[str] = []
    while words and tuple(names) not in _COMMANDS and len(names) < 4:
        word, *words = words
        if word.startswith("-") or (flags and flags[-1] in gcloud.WIDE_FLAGS):
            flags.append(word)
        elif names or word not in ("alpha", "beta"):
            names.append(word)
    if tuple(names) not in _COMMANDS:
        raise UserError(
            "that gcloud command submits no training job that I know. Paste `gcloud ai custom-jobs create ...`, "
            "`gcloud ai hp-tuning-jobs create ...` or `gcloud ai-platform jobs submit training ...`"
        )
    return _COMMANDS[tuple(names)]([*flags, *words])
