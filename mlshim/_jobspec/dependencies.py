"""What a folder says that its trainer needs installed."""

from __future__ import annotations

import os
import posixpath
import sys
from dataclasses import dataclass, field
from typing import Any

from packaging.requirements import Requirement

import mlshim
from mlshim._core.errors import UserError
from mlshim._jobspec import pip_files
from mlshim._jobspec.folder import Folder

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


@dataclass
class Requirements:
    source: str | None = None
    """The file that names them."""
    pip_words: list[str] = field(default_factory=list)
    """What follows `pip install`, in the folder."""
    named: list[Requirement] = field(default_factory=list)
    complete: bool = True
    """False where only pip can tell what else gets installed, as for a URL or a setup.py."""


def find(folder: Folder, asked: str | None) -> Requirements:
    """From the file that was asked for, or else the first of requirements.txt, pyproject.toml and setup.py."""
    if asked or (folder.root / "requirements.txt").exists():
        file = os.path.relpath(os.path.realpath(asked), folder.root) if asked else "requirements.txt"
        return _read(folder, file, [f"--requirement={file}"])
    project: dict[str, Any] = {}
    if "pyproject.toml" in folder.files:
        try:
            whole = tomllib.loads(_text(folder, "pyproject.toml"))
        except tomllib.TOMLDecodeError as error:
            raise UserError(f"pyproject.toml is not TOML ({error})", "correct it, or add a requirements.txt") from None
        project = whole.get("project") or {}
    if listed := [str(text) for text in project.get("dependencies") or ()]:
        return _read(folder, "pyproject.toml", listed)
    if "setup.py" in folder.files or "dependencies" in project.get("dynamic", ()):
        return Requirements("setup.py" if "setup.py" in folder.files else "pyproject.toml", ["."], complete=False)
    return Requirements()


def _text(folder: Folder, file: str) -> str:
    if file not in folder.files or not (folder.root / file).is_file():
        why = folder.why_not(file) or f"is not a file in {folder.root}"
        raise UserError(f"the job would not get {file}, which {why}", "keep the requirements in the trainer's folder")
    if (folder.root / file).stat().st_size > pip_files.MOST_BYTES:
        raise UserError(
            f"{file} is over {pip_files.MOST_BYTES >> 20} MiB", "list only the trainer's requirements there"
        )
    return (folder.root / file).read_text(encoding="utf-8-sig", errors="replace")


def _read(folder: Folder, source: str, pip_words: list[str]) -> Requirements:
    wanted = pip_files.read_words(pip_words, source, lambda file: _text(folder, file))
    for entry in (*wanted.entries, *wanted.constraints):
        if (asked := entry.requirement) and entry.name == "mlshim":
            if asked.url or not asked.specifier.contains(mlshim.__version__, prereleases=True):
                # pip would look for it on PyPI, where the name is not ours.
                fix = "remove that line, since this one travels with the job"
                raise UserError(f"{entry.where} asks for another mlshim", fix)
        path = posixpath.normpath(entry.path or ".")
        if path != "." and not any(each == path or each.startswith(f"{path}/") for each in folder.files):
            raise UserError(
                f"{entry.where} names {path[:200]}, which the job would not get",
                "Name the package as its index does, or give its path from the trainer's folder.",
            )
    named = [entry.requirement for entry in wanted.entries if entry.requirement]
    return Requirements(source, pip_words, named, len(named) == len(wanted.entries) and not wanted.unread)
