"""Where the trainer's own code is: on the laptop, and as the job received it."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from mlshim._jobspec.packages import Package
from mlshim._jobspec.spec import JobSpec
from mlshim._rehearsal.environment import Environment

_LITTER = (".*", "__pycache__", "*.pyc", "*.egg-info")


@dataclass(frozen=True)
class Code:
    root: Path
    files: tuple[str, ...]
    """Relative to `root`."""
    installed: bool
    """In site-packages. Otherwise each replica starts in a copy of `root`."""
    source: Path | None
    """The laptop's counterpart of `root`, where there is one."""
    paths: dict[str, str] = field(default_factory=dict)
    """The absolute paths that are written out in the code, each with its file and line."""

    @classmethod
    def of_folder(cls, folder: Path, source: Path | None) -> Code:
        return cls(folder.resolve(), tuple(files_under(folder)), False, source)

    @property
    def tops(self) -> list[str]:
        return sorted({file.partition("/")[0] for file in self.files})


def gather(spec: JobSpec, environment: Environment, packages: Sequence[Package], scratch: Path) -> Code:
    if local := spec.local_package:
        root = scratch / "app"
        for folder in local.folders:
            shutil.copytree(local.root / folder, root / folder, ignore=_ignored, dirs_exist_ok=True)
        return Code(root, tuple(files_under(root)), False, local.root)
    # The trainer is in whichever packages hold a module that the job runs, or were built from the user's folder.
    entries = [pool.trainer.entry for pool in spec.pools]
    tops = {entry[-1].partition(".")[0] for entry in entries if entry}
    source = spec.package_path
    tops |= {source.name} if source else set()
    installed = [environment.files_of(package.name) for package in packages if package.name != "mlshim"]
    files = [
        file
        for each in installed
        if any(file.partition("/")[0].removesuffix(".py") in tops for file in each)
        for file in each
        if not file.partition("/")[0].endswith(".dist-info")
    ]
    return Code(environment.site, tuple(files), True, source.parent if source else None)


def _ignored(folder: str, names: list[str]) -> list[str]:
    return [name for name in names if name == "__pycache__" or _is_tool_folder(os.path.join(folder, name))]


def _is_tool_folder(path: str) -> bool:
    return path.endswith("/.git") or os.path.isfile(os.path.join(path, "pyvenv.cfg"))


def files_under(folder: Path) -> Iterator[str]:
    """Relative paths, without hidden files and Python's own litter."""
    litter = shutil.ignore_patterns(*_LITTER)
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(set(folders) - litter(parent, folders))
        yield from (os.path.relpath(Path(parent, name), folder) for name in sorted(set(names) - litter(parent, names)))
