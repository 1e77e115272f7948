"""Lays out the files that a Dockerfile's COPY and ADD lines bring into an image."""

from __future__ import annotations

import fnmatch
import glob
import os
import posixpath
import shutil
import tarfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from mlshim._core.errors import UserError
from mlshim._jobspec import documents
from mlshim._jobspec.dockerfile import Copy, within
from mlshim._jobspec.messages import Stopped
from mlshim.findings import Finding

MOST_BYTES, MOST_FILES = 2 << 30, 100_000
_MOST_PATTERNS = 1000


def is_tool_folder(path: str | Path) -> bool:
    """A repository's or an environment's own, which no trainer needs."""
    marks = (os.path.join(path, mark) for mark in ("pyvenv.cfg", "conda-meta"))
    return os.path.basename(path) in (".git", "__pycache__") or any(map(os.path.exists, marks))


def _matches(pattern: Sequence[str], path: Sequence[str]) -> bool:
    """Whether the pattern names the path, or a folder above it."""
    reached = {0}
    for part in pattern:
        if part == "**":
            reached = set(range(min(reached), len(path) + 1))
        elif not (reached := {at + 1 for at in reached if at < len(path) and fnmatch.fnmatchcase(path[at], part)}):
            return False
    return True


class Context:
    """The folder that `docker build` is given. Unlike git's, its ignore patterns all start from the top."""

    def __init__(self, folder: Path, dockerfile: Path | None = None) -> None:
        self.folder = folder
        candidates = [Path(f"{dockerfile}.dockerignore")] * bool(dockerfile) + [folder / ".dockerignore"]
        text = next((documents.read_text(each, str(each)) for each in candidates if each.is_file()), "")
        lines = [line.strip() for line in text.splitlines() if line.strip() and not line.startswith("#")]
        if len(lines) > _MOST_PATTERNS:
            raise UserError(f".dockerignore holds more than the limit of {_MOST_PATTERNS:,} patterns")
        self._rules = [
            (line[0] != "!", posixpath.normpath(line.lstrip("! ").replace("[^", "[!")).strip("/").split("/"))
            for line in lines
        ]
        self.origins: dict[tuple[str, Path], None] = {}
        """Each folder of the image, from its root, with a folder that it was filled from."""
        self._files = self._bytes = 0

    def ignores(self, path: Path) -> bool:
        parts = path.relative_to(self.folder).parts if path.is_relative_to(self.folder) else ()
        return bool(parts) and next((out for out, rule in reversed(self._rules) if _matches(rule, parts)), False)

    def _walk(self, source: Path) -> Iterator[Path]:
        may_return = not all(out for out, _ in self._rules)
        for parent, folders, names in os.walk(source):
            inside = [Path(parent, name) for name in folders]
            folders[:] = [
                each.name for each in inside if not is_tool_folder(each) and (may_return or not self.ignores(each))
            ]
            yield from (path for path in (*inside, *map(Path(parent).joinpath, names)) if not self.ignores(path))

    def lay_out(self, copy: Copy, root: Path) -> None:
        target = root / copy.target.strip("/")
        try:
            for name in copy.sources:
                into = target / posixpath.basename(name) if copy.target.endswith("/") or target.is_dir() else target
                if copy.text is not None:
                    into.parent.mkdir(parents=True, exist_ok=True)
                    into.write_text(copy.text, encoding="utf-8")
                    continue
                for source in self._sources(name, copy):
                    self._bring(source, target, copy, root)
        except (OSError, tarfile.TarError) as error:
            raise UserError(f"cannot copy this here ({error})", None, copy.where) from None

    def _sources(self, name: str, copy: Copy) -> list[Path]:
        pattern = within("/", name).lstrip("/") or "."
        there = [self.folder / each for each in sorted(glob.glob(pattern, root_dir=self.folder))]
        found = [path for path in there if not self.ignores(path) or any(self._walk(path))]
        if not found and pattern == glob.escape(pattern):
            why = ".dockerignore leaves it out" if there else f"it is not in {self.folder}"
            fix = (
                "Take it out of .dockerignore." if there else "Correct the path, which starts from the build's folder."
            )
            raise Stopped(Finding("image", "fail", f"Docker could not copy {name}: {why}", fix, copy.where))
        return found

    def _bring(self, source: Path, target: Path, copy: Copy, root: Path) -> None:
        if source.is_dir():
            target.mkdir(parents=True, exist_ok=True)
            self.origins[str(target.relative_to(root)), source] = None
            for path in self._walk(source):
                into = target / path.relative_to(source)
                if path.is_file():
                    self._copy(path, into)
                elif path.is_dir() and not is_tool_folder(path):
                    into.mkdir(parents=True, exist_ok=True)
        elif copy.unpacks and source.is_file() and tarfile.is_tarfile(source):
            with tarfile.open(source) as archive:
                for member in archive:
                    if member.isfile() and (data := archive.extractfile(member)):
                        into = self._make_room(target / within("/", member.name).lstrip("/"), member.size)
                        with into.open("wb") as file:
                            shutil.copyfileobj(data, file)
                        into.chmod(member.mode | 0o600)
        elif source.is_file():
            into = target / source.name if copy.target.endswith("/") or target.is_dir() else target
            self.origins[str(into.parent.relative_to(root)), source.parent] = None
            self._copy(source, into)

    def _copy(self, source: Path, into: Path) -> None:
        shutil.copy(source, self._make_room(into, source.stat().st_size))

    def _make_room(self, path: Path, size: int) -> Path:
        self._files, self._bytes = self._files + 1, self._bytes + size
        if self._files > MOST_FILES or self._bytes > MOST_BYTES:
            raise UserError(
                f"the image would get more than the limit of {MOST_BYTES >> 30} GiB or {MOST_FILES:,} files",
                f"Name data and weights in {self.folder / '.dockerignore'}, and keep them in the bucket.",
            )
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        return path
