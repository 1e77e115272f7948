"""A job as its service would receive it, whichever command described it."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from mlshim.findings import Finding

SEND_THE_WHEEL = "Send mlshim's wheel with --packages, or put it first in --python-package-uris. It is not on PyPI."


@dataclass(frozen=True)
class Pool:
    """Replicas that run the same command."""

    role: str
    """As TF_CONFIG spells it."""
    count: int
    entry: tuple[str, ...]
    """("-m", MODULE), or (SCRIPT,)."""
    args: tuple[str, ...] = ()
    env: dict[str, str] = field(default_factory=dict)

    @property
    def through_mlshim_run(self) -> bool:
        return self.entry == ("-m", "mlshim") and self.args[:1] == ("run",)

    @property
    def trainer(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """The entry and the arguments of the trainer itself, which may stand behind `mlshim run`."""
        if not self.through_mlshim_run:
            return self.entry, self.args
        words = self.args[1:]
        length = 2 if words[:1] == ("-m",) else 1
        return words[:length], words[length:]


@dataclass(frozen=True)
class LocalPackage:
    """Vertex AI's `local-package-path`: gcloud copies the code into an image, and installs only its dependencies."""

    root: Path
    folders: tuple[str, ...]
    requirements: tuple[str, ...]


@dataclass
class Submission:
    service: Literal["ai-platform", "vertex"]
    name: str
    pools: list[Pool]
    """The primary's comes first."""
    packages: list[str] = field(default_factory=list)
    """Local paths and gs:// URLs, in the order of their installation."""
    package_path: Path | None = None
    local_package: LocalPackage | None = None
    output: str | None = None
    """The job dir, or Vertex AI's base output directory."""
    image: str | None = None
    runtime: str | None = None
    python: str | None = None
    project: str | None = None
    region: str | None = None
    trial: str | None = None
    warnings: list[Finding] = field(default_factory=list)


class Stopped(Exception):
    """The trainer cannot be started, for the reason in `finding`."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(finding.detail)
        self.finding = finding


def limit(detail: str, fix: str | None = None) -> Finding:
    """Something that the rehearsal cannot do and the service can, so no fault of the trainer's."""
    return Finding("rehearsal's limit", "skip", detail, fix)


def some(names: list[str], most: int = 4) -> str:
    """A list for a sentence."""
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
