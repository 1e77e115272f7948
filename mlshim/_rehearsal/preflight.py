"""What reading a folder shows before `mlshim submit` sends it. Nothing is installed or run."""

from __future__ import annotations

import posixpath
import re
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from importlib import metadata
from typing import Any, Literal

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from mlshim._jobspec import bundle, images
from mlshim._jobspec.dependencies import Requirements
from mlshim._jobspec.folder import Folder
from mlshim._jobspec.spec import JobSpec
from mlshim._rehearsal import scan
from mlshim._reports.import_errors import distribution_of
from mlshim.findings import Finding

_FRAMEWORKS = {"lightning", "pytorch_lightning", "accelerate", "deepspeed", "trl", "transformers"}
_TAKES_RANKS = re.compile(r"LOCAL_RANK|init_process_group|init_device_mesh")
_DRIVES_ALL_GPUS = re.compile(r"""\b(?:spawn|start_processes|DataParallel)\(|device_map["']?\s*[=:]\s*["']auto""")


class Program(scan._Scan):
    """The files that a trainer's imports reach, and what they import from elsewhere."""

    def __init__(self, folder: Folder, entry: Sequence[str]) -> None:
        self.folder, self.entry = folder, entry
        self.base = "" if entry[0] == "-m" else posixpath.dirname(posixpath.normpath(entry[0]))
        code = [file for file in folder.files if file.endswith(".py") and (folder.root / file).is_file()]
        # At any depth, since a trainer may add a folder to sys.path.
        modules = [file.split("/") for file in folder.files if file.endswith((".py", ".pyx", ".so"))]
        self._own = {part.partition(".")[0] for parts in modules for part in parts}
        super().__init__(str(folder.root), code, [self.base])
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if entry[0] == "-m":
                self.reach(f"{entry[1]}.__main__", True)
            else:
                self.read(posixpath.normpath(entry[0]), True)
        self._imported = {problem.get("missing") for problem in self.problems.values()}
        self.text = "\n".join((folder.root / file).read_text(errors="replace") for file in self.seen)

    def missing_part(self, module: str, names: list[str]) -> str | None:
        """Every module that is neither Python's nor the trainer's own, whatever this machine has installed."""
        top = module.partition(".")[0]
        if top in sys.stdlib_module_names or top in ("mlshim", "__main__"):
            return None
        if left_out := [each for each in (module, *(f"{module}.{name}" for name in names)) if self.why_not(each)]:
            return left_out[0]
        return None if top in self._own else top

    def why_not(self, module: str) -> str | None:
        """Why a module of the trainer's own does not travel."""
        stem = posixpath.join(self.base, module.replace(".", "/"))
        for path in (f"{stem}.py", f"{stem}/__init__.py"):
            if (self.folder.root / path).is_file() and (why := self.folder.why_not(path)):
                return f"{path} {why}"
        return None

    def lacks(self, module: str) -> bool:
        """Whether a module to run is missing from a package of the trainer's own. Any other may get installed."""
        top = module.partition(".")[0]
        is_own = (self.folder.root / top).is_dir() or (self.folder.root / f"{top}.py").is_file()
        return is_own and not self.file_of(module) and not self.file_of(f"{module}.__main__")

    @property
    def suits_torchrun(self) -> bool:
        """Not one that starts its own processes, or spreads one over all GPUs: each copy would take them all."""
        uses_torch = "torch" in self._imported or (
            bool(self._imported & _FRAMEWORKS) and "tensorflow" not in self._imported
        )
        return uses_torch and ("LOCAL_RANK" in self.text or not _DRIVES_ALL_GPUS.search(self.text))

    @property
    def takes_ranks(self) -> bool:
        return bool(self._imported & _FRAMEWORKS or _TAKES_RANKS.search(self.text))


def findings(program: Program, spec: JobSpec, needs: Requirements) -> Iterator[Finding]:
    image = images.describe(spec, None, ())
    plain, python = images.PLAIN_PYTHON.fullmatch(image.name or ""), image.python
    yield from images.availability(image.name)
    if python and tuple(map(int, python.split("."))) < (3, 10):
        yield Finding("image", "fail", f"{image.name} has Python {python}", "Use an image with Python 3.10 or later.")
    held = (
        [Requirement(text) for text in (*image.requirements, *image.listed.values())]
        if image.known and not plain
        else []
    )
    names, all_known = _installed_with([*needs.named, *held, *bundle.own_requirements()])
    owners = metadata.packages_distributions()
    said, unchecked = set(), []
    for problem in sorted(program.problems.values(), key=lambda problem: not problem["certain"]):
        where = f"{problem['file']}:{problem['line']}"
        status: Literal["fail", "warn"] = "fail" if problem["certain"] else "warn"
        module = problem.get("missing")
        if module is None:
            yield Finding("syntax", status, _syntax(problem), "Correct that line.", where)
        elif module in said:
            continue
        elif why := program.why_not(module):
            fix = "Let it travel with a line `!PATH` in .gcloudignore, and keep secrets in --secret."
            yield Finding("missing-module", status, f"the job would not get {module}: {why}", fix, where)
        elif names.isdisjoint(map(canonicalize_name, [module, distribution_of(module), *owners.get(module, ())])):
            if plain and all_known and needs.complete:
                name = owners.get(module, [distribution_of(module)])[0]
                fix = f"Add {name} to {needs.source or 'a requirements.txt in this folder'}."
                yield Finding("missing-module", status, f"nothing installs {module} on {image.name}", fix, where)
            else:
                unchecked.append(module)
        said.add(module)
    if unchecked:
        detail = f"no requirement is known to bring {', '.join(sorted(unchecked))}, and the image was not looked into"
        yield Finding("imports", "skip", detail, f"List what it lacks in {needs.source or 'requirements.txt'}.")


def _syntax(problem: dict[str, Any]) -> str:
    return f"this Python cannot compile `{problem['text'][:80]}`: {problem['syntax']}"


def _installed_with(requirements: Iterable[Requirement]) -> tuple[set[str], bool]:
    """What these bring, going by this machine's copies, and whether it has a copy of each."""
    waiting, seen, all_known = list(requirements), set(), True
    while waiting:
        requirement = waiting.pop()
        name = canonicalize_name(requirement.name)
        for extra in ("", *requirement.extras):
            if (name, extra) in seen:
                continue
            seen.add((name, extra))
            try:
                brought = [Requirement(text) for text in metadata.requires(name) or ()]
            except (metadata.PackageNotFoundError, InvalidRequirement):
                all_known = False
                continue
            waiting += [each for each in brought if not each.marker or each.marker.evaluate({"extra": extra})]
    return {name for name, _ in seen}, all_known
