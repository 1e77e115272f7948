"""What the user can choose about a rehearsal."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mlshim._rehearsal.containers import Build


@dataclass(frozen=True)
class Options:
    """The options of `mlshim rehearse`, and what `mlshim submit` knows about a container."""

    buckets: Sequence[str] = ()
    read_only_buckets: Sequence[str] = ()
    image: str | None = None
    image_requirements: str | None = None
    image_packages: Sequence[str] = ()
    python: str | None = None
    workers: int | None = None
    logs_writer: bool = True
    preempt_after: float | None = None
    time_limit: float = 600.0
    hang_after: float = 60.0
    colour: bool = False
    package_path: Path | None = None
    build: Build | None = None

    folder: Path | None = None
    """All the files in a container's working directory. Its command then starts the trainer and installs nothing."""
    source: Path | None = None
    """The user's folder that `folder` was packed from, so that a file which was left out can be named."""
