"""gcloud's own grammar: flags, lists and dictionaries."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from mlshim._core.errors import UserError
from mlshim._flags.grammar import probably_meant
from mlshim.findings import Finding

# Every command takes these, and none but --project changes what a trainer sees.
WIDE_FLAGS = (
    *("--project", "--account", "--billing-project", "--configuration", "--impersonate-service-account"),
    *("--access-token-file", "--format", "--flatten", "--trace-token", "--verbosity"),
)
WIDE_SWITCHES = ("--quiet", "-q", "--log-http", "--user-output-enabled", "--no-user-output-enabled")
KMS_FLAGS = ("--kms-key", "--kms-keyring", "--kms-location", "--kms-project")


@dataclass
class GcloudLine:
    flags: dict[str, list[str]] = field(default_factory=dict)
    positionals: list[str] = field(default_factory=list)
    passed: list[str] | None = None
    """What follows the bare `--`."""
    warnings: list[Finding] = field(default_factory=list)

    def last(self, flag: str) -> str | None:
        return self.flags[flag][-1] if flag in self.flags else None


def read_line(words: Sequence[str], flags: Collection[str], switches: Collection[str]) -> GcloudLine:
    line, waiting = GcloudLine(), list(words)
    flags, switches = (*flags, *WIDE_FLAGS), (*switches, *WIDE_SWITCHES)
    while waiting:
        word = waiting.pop(0)
        if word == "--":
            line.passed = waiting
            break
        name, equals, value = word.partition("=")
        spaced = not equals and bool(waiting) and not waiting[0].startswith("-")
        if not word.startswith("-"):
            line.positionals.append(word)
        elif name in flags:
            if not equals and not spaced:
                raise UserError(f"{name} needs a value. If the value starts with a dash, write {name}=VALUE")
            line.flags.setdefault(name, []).append(value if equals else waiting.pop(0))
        elif name not in switches:
            del waiting[:spaced]
            meant = probably_meant(name, (*flags, *switches), 0.8)
            fix = f"Did you mean {meant}?" if meant else "If it is the trainer's, put it among the trainer's arguments."
            line.warnings.append(
                Finding("command", "warn", f"ignored {name}, which is no gcloud flag that I know", fix)
            )
    return line


def split_list(text: str, separator: str = ",") -> list[str]:
    """A list flag's items. A leading ^X^ makes X the separator (`gcloud topic escaping`)."""
    if chosen := re.fullmatch(r"(?s)\^([^^]+)\^(.*)", text):
        separator, text = chosen[1], chosen[2]
    return text.removesuffix(separator).split(separator) if text else []


def split_dict(flag: str, text: str, keys: Collection[str]) -> dict[str, str]:
    found = {}
    for item in split_list(text):
        key, equals, value = item.partition("=")
        if not equals or key not in keys:
            meant = probably_meant(key, keys)
            advice = f"did you mean {meant}=...?" if meant else f"write KEY=VALUE, with keys from {', '.join(keys)}"
            raise UserError(f"gcloud would refuse {key!r} in {flag}: {advice}")
        found[key] = value
    return found
