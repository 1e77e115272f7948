"""gcloud's own grammar: flags, lists, dictionaries and --config files."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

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
class Line:
    flags: dict[str, list[str]] = field(default_factory=dict)
    positionals: list[str] = field(default_factory=list)
    passed: list[str] | None = None
    """What follows the bare `--`."""
    warnings: list[Finding] = field(default_factory=list)

    def last(self, flag: str) -> str | None:
        return self.flags[flag][-1] if flag in self.flags else None


def read_line(words: Sequence[str], flags: Collection[str], switches: Collection[str]) -> Line:
    line, waiting = Line(), list(words)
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


def count(value: object, name: str) -> int:
    if not re.fullmatch(r"[0-9]{1,6}", str(value)):
        raise UserError(f"{name} is {value!r}: give a whole number from 0 up")
    return int(str(value))


def bucket_url(value: str | None, name: str) -> str | None:
    if value is not None and not re.match(r"gs://[^/]", value):
        raise UserError(f"{name} is {value!r}, and the service takes only a URL such as gs://my-bucket/job")
    return value


def module_entry(module: str | None, name: str) -> tuple[str, str]:
    if not module:
        raise UserError(f"name the module to run with {name}, as in trainer.task")
    if "/" in module or module.endswith(".py"):
        dotted = module.removesuffix(".py").strip("./").replace("/", ".")
        raise UserError(f"{name} takes a module's name, not a file's: write {dotted}")
    return "-m", module


class Section:
    """A mapping in a --config file. A value of the wrong kind is refused under its full name."""

    def __init__(self, values: object, name: str) -> None:
        if not isinstance(values, dict | None):
            raise UserError(f"{name} should hold `key: value` lines")
        self.values: dict[str, Any] = values or {}
        self.name = name

    def __bool__(self) -> bool:
        return bool(self.values)

    def section(self, key: str) -> Section:
        return Section(self.values.get(key), f"{key} in {self.name}")

    def sections(self, key: str) -> list[Section]:
        return [Section(each, f"{key} in {self.name}") for each in self._repeated(key)]

    def text(self, key: str) -> str | None:
        value = self.values.get(key)
        return None if value is None else self._text(key, value)

    def texts(self, key: str) -> list[str]:
        return [self._text(key, each) for each in self._repeated(key)]

    def _repeated(self, key: str) -> list[object]:
        # gcloud lets a lone value stand for a list of one, and its own examples do so.
        value = self.values.get(key)
        return [] if value is None else value if isinstance(value, list) else [value]

    def _text(self, key: str, value: object) -> str:
        if not isinstance(value, str):
            raise UserError(f"{key} in {self.name} should be one value, not a list or a mapping")
        if "\0" in value:
            raise UserError(f"{key} in {self.name} holds a NUL character, which no process can be given")
        return value

    def unknown(self, known: Collection[str]) -> list[Finding]:
        return [
            Finding(
                "command",
                "warn",
                f"ignored {key} in {self.name}, which is no key that I know",
                f"Did you mean {meant}?" if (meant := probably_meant(str(key), known)) else None,
            )
            for key in self.values
            if key not in known
        ]


def read_config(path: str | None) -> Section:
    if path is None:
        return Section(None, "--config")
    try:
        import yaml
    except ImportError:
        raise UserError("reading --config needs PyYAML: install mlshim's `testing` extra") from None

    class Loader(yaml.SafeLoader):
        """Keeps every value as it was written, or runtime 2.10 would become 2.1."""

    for kind in ("int", "float", "bool", "timestamp"):
        Loader.add_constructor(f"tag:yaml.org,2002:{kind}", lambda loader, node: node.value)
    try:
        return Section(yaml.load(Path(path).expanduser().read_bytes(), Loader), path)
    except OSError as exc:
        raise UserError(f"cannot read --config {path}: {exc.strerror}. Run this where you would run gcloud") from None
    except yaml.YAMLError as exc:
        # Not the exception's own text, which quotes lines that may hold a secret.
        mark = getattr(exc, "problem_mark", None)
        place = f" at line {mark.line + 1}: {getattr(exc, 'problem', '')}" if mark else ""
        raise UserError(f"--config {path} is neither YAML nor JSON{place}") from None
