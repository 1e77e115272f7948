"""What a job's image holds, as far as its name says.

Real images hold more. Assuming too little costs a needless line in setup.py, and assuming too much a failed job.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from mlshim._core.errors import UserError
from mlshim._jobspec.spec import JobSpec, Legacy

_NAME = re.compile(
    r"(?P<kind>tf2?|pytorch|sklearn|scikit-learn|xgboost)-(?:cpu|gpu|tpu|xla|cu\d+)\."
    r"(?P<major>\d+)-(?P<minor>\d+)(?:\.py3(?P<python>\d+))?(?:[:@].*)?"
)
_FRAMEWORKS = {"tf": "tensorflow", "tf2": "tensorflow", "pytorch": "torch", "sklearn": "scikit-learn"}
# Storage 2.14 is the newest that accepts these images' api-core.
_GOOGLE_LIBRARIES = ("protobuf==3.20.3", "google-cloud-storage==2.14.0", "google-api-core==1.34.1")
_KNOWN = {
    ("tensorflow", "2.17"): ("tensorflow==2.17.1", "requests==2.32.3", *_GOOGLE_LIBRARIES),
    ("torch", "2.4"): ("torch==2.4.*", "numpy<2", *_GOOGLE_LIBRARIES),
}
_BUILD_TOOLS = ("setuptools", "wheel; python_version < '3.8'")


@dataclass(frozen=True)
class Image:
    name: str | None
    python: str | None
    requirements: tuple[str, ...]
    known: bool
    """False where neither the name nor the user says what it holds."""


def describe(spec: JobSpec, listing: str | None, added: Sequence[str], other: str | None = None) -> Image:
    """`listing` is a file that replaces what the name implies, and `added` goes on top of either.

    `other` is an image to take in place of the job's.
    """
    legacy = spec.legacy or Legacy()
    name, python, implied = other or spec.primary.image, None if other else legacy.python, []
    if match := _NAME.fullmatch((name or "").rpartition("/")[2]):
        framework, release = _FRAMEWORKS.get(match["kind"], match["kind"]), (int(match["major"]), int(match["minor"]))
        implied = _contents(framework, *release)
        python = f"3.{match['python']}" if match["python"] else python
        if not python and framework in ("tensorflow", "torch"):
            python = "3.7"  # Names began to say so when the images moved on from it.
    elif legacy.runtime and not name:
        name, implied = (
            f"runtime {legacy.runtime}",
            _contents("tensorflow", *map(int, legacy.runtime.split("."))),
        )
    chosen = [*(implied if listing is None else _read(listing)), *added]
    by_name = {_name(text): text for text in (*_BUILD_TOOLS, *chosen)}
    return Image(name, python, tuple(sorted(by_name.values())), bool(chosen) or listing is not None)


def _contents(framework: str, major: int, minor: int) -> list[str]:
    known = _KNOWN.get((framework, f"{major}.{minor}"))
    guessed = [f"{framework}=={major}.{minor}.*", "google-cloud-storage"]
    if framework == "tensorflow" and (major, minor) < (2, 10):
        guessed.append("protobuf<3.21")  # These releases don't state the bound, and fail to import without it.
    # Later releases have no pkg_resources, which every prebuilt image has.
    return [*(known or guessed), "setuptools<81"]


def _read(path: str) -> list[str]:
    try:
        lines = Path(path).expanduser().read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeError) as exc:
        raise UserError(f"cannot read --image-requirements {path}: {getattr(exc, 'strerror', exc)}") from None
    lines = [re.sub(r"(^|\s)#.*", "", line).strip() for line in lines]
    # `pip freeze` in a conda image points at build folders that no longer exist.
    return [re.sub(r"\s*@ file:///(?!.*\.(whl|tar\.gz)$).*", "", line) for line in lines if line]


def _name(text: str) -> str:
    try:
        return canonicalize_name(Requirement(text).name)
    except InvalidRequirement:
        raise UserError(f"{text!r} is not a requirement: describe the image with lines such as pandas==2.2.3") from None
