"""The result of a check, and its one renderer."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Literal

from mlshim._core.secrets import redact

__all__ = ["Finding"]

_COLOURS = {"ok": 32, "warn": 33, "fail": 31, "skip": 90}


@dataclass(frozen=True)
class Finding:
    """What a check found. True unless it failed."""

    check: str
    status: Literal["ok", "warn", "fail", "skip"]
    detail: str
    fix: str | None = None
    where: str | None = None
    """The place at fault, such as `trainer/task.py:12`."""

    def __post_init__(self) -> None:
        if self.status not in _COLOURS:
            raise ValueError(f"status must be one of {', '.join(_COLOURS)}, not {self.status!r}")
        # Here, since a finding is also shown by its repr, and by whoever prints one of its fields.
        for name in ("detail", "fix", "where"):
            if isinstance(text := getattr(self, name), str):
                object.__setattr__(self, name, redact(text))

    @property
    def cause(self) -> str:
        """`detail`, under the name that errors and reports give it."""
        return self.detail

    def __bool__(self) -> bool:
        return self.status != "fail"

    def __str__(self) -> str:
        return as_text([self])


def as_dict(finding: Finding) -> dict[str, str | None]:
    return {key: value and redact(value) for key, value in asdict(finding).items()}


def as_json(findings: Iterable[Finding]) -> str:
    return json.dumps([as_dict(finding) for finding in findings], indent=2)


def as_text(findings: Iterable[Finding], *, colour: bool = False) -> str:
    blocks = []
    for finding in findings:
        label = finding.status.upper().ljust(4)
        if colour:
            label = f"\x1b[{_COLOURS[finding.status]}m{label}\x1b[0m"
        body = f"{finding.check}: {finding.detail}" + (f" (at {finding.where})" if finding.where else "")
        body += f"\nfix: {finding.fix}" if finding.fix else ""
        blocks.append(f"{label}  " + redact(body).replace("\n", "\n      "))
    return "\n".join(blocks)
