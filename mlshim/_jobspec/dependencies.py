"""What a folder says that its trainer needs installed."""

from __future__ import annotations

import os
import posixpath
import re
import sys
from dataclasses import dataclass, field
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

import mlshim
from mlshim._core.errors import UserError
from mlshim._jobspec.folder import Folder

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_MOST_BYTES = 4 << 20
_INCLUDED = re.compile(r"(?:-(?P<short>[rc])|--(?P<long>r)equirement|--constraint)[\s=]*(?P<file>\S.*)")
_PATH = re.compile(r"(?:-e\s*|--editable[\s=]*|[\w.,\[\]-]+\s*@\s*)?(?:file:(?://)?|(?=[./~]))(?P<path>[^\s\[;#]+)")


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
        found = Requirements(file, [f"--requirement={file}"])
        _read_file(folder, file, found, set())
        return found
    project: dict[str, Any] = {}
    if "pyproject.toml" in folder.files:
        try:
            whole = tomllib.loads(_text(folder, "pyproject.toml"))
        except tomllib.TOMLDecodeError as error:
            raise UserError(f"pyproject.toml is not TOML ({error})", "correct it, or add a requirements.txt") from None
        project = whole.get("project") or {}
    if listed := [str(text) for text in project.get("dependencies") or ()]:
        found = Requirements("pyproject.toml", listed)
        for text in listed:
            _read_line(folder, "pyproject.toml", text, found)
        return found
    if "setup.py" in folder.files or "dependencies" in project.get("dynamic", ()):
        return Requirements("setup.py" if "setup.py" in folder.files else "pyproject.toml", ["."], complete=False)
    return Requirements()


def _text(folder: Folder, file: str) -> str:
    if file not in folder.files or not (folder.root / file).is_file():
        why = folder.why_not(file) or f"is not a file in {folder.root}"
        raise UserError(f"the job would not get {file}, which {why}", "keep the requirements in the trainer's folder")
    if (folder.root / file).stat().st_size > _MOST_BYTES:
        raise UserError(f"{file} is over {_MOST_BYTES >> 20} MiB", "list only the trainer's requirements there")
    return (folder.root / file).read_text(encoding="utf-8-sig", errors="replace")


def _read_file(folder: Folder, file: str, found: Requirements, seen: set[str]) -> None:
    seen.add(file)
    for line in _text(folder, file).replace("\\\n", "").splitlines():
        line = re.sub(r"(^|\s)#.*", "", line).strip()
        if not (included := _INCLUDED.fullmatch(line)):
            _read_line(folder, file, line.partition(" --")[0], found)
        elif "://" in included["file"]:
            found.complete = False
        elif (other := posixpath.normpath(posixpath.join(posixpath.dirname(file), included["file"]))) not in seen:
            installs = "r" in included.group("short", "long")
            _read_file(folder, other, found if installs else Requirements(), seen)


def _read_line(folder: Folder, file: str, line: str, found: Requirements) -> None:
    if not line or (line.startswith("-") and not line.startswith(("-e", "--editable"))):
        return
    try:
        requirement = Requirement(line)
    except InvalidRequirement:
        requirement = None
    if requirement and canonicalize_name(requirement.name) == "mlshim":
        if requirement.url or not requirement.specifier.contains(mlshim.__version__, prereleases=True):
            # pip would look for it on PyPI, where the name is not ours.
            raise UserError(f"{file} asks for another mlshim", "remove that line, since this one travels with the job")
    if local := _PATH.match(line):
        path = posixpath.normpath(local["path"])
        if path != "." and not any(each == path or each.startswith(f"{path}/") for each in folder.files):
            raise UserError(
                f"{file} names {local['path'][:200]}, which the job would not get",
                "Name the package as its index does, or give its path from the trainer's folder.",
            )
    if requirement:
        found.named.append(requirement)
    else:
        found.complete = False
