"""Reads what pip is asked to install: a requirements file, or the words after `pip install`."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from mlshim._core.errors import UserError
from mlshim._jobspec import documents

MOST_BYTES, MOST_LINES, MOST_FILES = 4 << 20, 10_000, 100
_LONGEST_LINE = 100_000
_SHORT = {"r": "requirement", "c": "constraint", "e": "editable", "i": "index-url", "f": "find-links", "t": "target"}
# The options that decide what gets installed. Each other one is passed over, with its value if it takes one.
_CHOOSING = ("index-url", "extra-index-url", "find-links", "no-binary", "only-binary")
_VALUED = (
    *(*_SHORT.values(), *_CHOOSING, "hash", "trusted-host", "use-feature", "use-deprecated", "config-settings"),
    *("global-option", "timeout", "default-timeout", "retries", "cache-dir", "progress-bar", "prefix", "root"),
    *("upgrade-strategy", "root-user-action", "proxy", "cert", "python"),
)
_ARCHIVE = r"\.(?:whl|zip|tgz|tar(?:\.\w+)?)"
_PATH = re.compile(rf"(?:[\w.,\[\]-]+\s*@\s*)?file:(?://)?|(?=[./~])|(?=[^\s:@;]*(?:/|{_ARCHIVE}$))")


@dataclass(frozen=True)
class Entry:
    """One thing to install."""

    text: str
    """As written, without its options."""
    where: str
    requirement: Requirement | None = None
    """None for a bare URL or path, whose name only pip can tell."""
    path: str | None = None
    """The file or folder that it names, from where pip runs."""
    hashes: tuple[str, ...] = ()

    @property
    def name(self) -> str | None:
        return canonicalize_name(self.requirement.name) if self.requirement else None

    @property
    def line(self) -> str:
        return " ".join([self.text, *(f"--hash={each}" for each in self.hashes)])


@dataclass
class Wanted:
    entries: list[Entry] = field(default_factory=list)
    constraints: list[Entry] = field(default_factory=list)
    options: list[tuple[str, ...]] = field(default_factory=list)
    """Such as ("--extra-index-url", URL) and ("--pre",)."""
    unread: list[str] = field(default_factory=list)
    """The included files that are URLs."""


def read(path: str, open_text: Callable[[str], str] | None = None) -> Wanted:
    """`open_text` gives the text of `path`, and of each file that it includes."""
    return read_words([f"--requirement={path}"], path, open_text)


def read_words(words: Sequence[str], where: str, open_text: Callable[[str], str] | None = None) -> Wanted:
    reader = _Reader(open_text or (lambda path: documents.read_text(path, f"the requirements in {path}", MOST_BYTES)))
    reader.take(words, where, "", reader.wanted.entries)
    return reader.wanted


def entry(text: str, where: str, hashes: tuple[str, ...] = ()) -> Entry:
    url = re.fullmatch(r"[a-z+]+://\S+(?:\s*;.*)?", text)
    egg = re.search(r"[#&]egg=([\w.,\[\]-]+)", text)
    if url and egg:
        text = f"{egg[1]} @ {text}"
    local = _PATH.match(text)
    path = re.split(r"[\[;#]", text[local.end() :])[0].strip() if local else None
    try:
        requirement = None if local and not local[0] else Requirement(text)
    except (InvalidRequirement, RecursionError):
        if not path and (egg or not url):
            raise UserError(f"{text[:200]!r} is not a requirement", "write one such as pandas==2.2.3", where) from None
        requirement = None
    return Entry(text, where, requirement, path, hashes)


def _lines(text: str) -> Iterator[tuple[int, str]]:
    """Each line with its continuations and without its comment, and the number of its start."""
    parts: list[str] = []
    for number, line in enumerate([*text.splitlines(), ""], 1):
        goes_on = line.endswith("\\") and not line.lstrip().startswith("#")
        parts.append(line[:-1] if goes_on else f" {line}" if line.lstrip().startswith("#") else line)
        if not goes_on:
            whole = re.sub(r"(?:^|\s)#.*", "", "".join(parts)).strip()
            if whole:
                yield number - len(parts) + 1, whole
            parts.clear()


class _Reader:
    def __init__(self, open_text: Callable[[str], str]) -> None:
        self.open_text, self.wanted = open_text, Wanted()
        self.seen: set[tuple[str, int]] = set()
        self.size = self.lines = 0

    def take(self, words: Sequence[str], where: str, folder: str, into: list[Entry]) -> tuple[str, ...]:
        """Returns the hashes among the words."""
        hashes, waiting = [], iter(words)
        for word in waiting:
            if not word.startswith("-"):
                into.append(entry(word, where))
                continue
            name, _, value = word[2:].partition("=") if word[:2] == "--" else (_SHORT.get(word[1:2], ""), "", word[2:])
            if name in _VALUED and not (value := value or next(waiting, "")):
                raise UserError(f"{word} has no value", "write one after it", where)
            if name in ("requirement", "constraint"):
                self.include(value, folder, self.wanted.constraints if name == "constraint" else into)
            elif name == "editable":
                into.append(entry(value, where))
            elif name == "hash":
                hashes.append(value)
            elif name in _CHOOSING:
                beside = os.path.join(folder, value)
                is_folder = name == "find-links" and os.path.exists(beside)
                self.wanted.options.append((f"--{name}", os.path.abspath(beside) if is_folder else value))
            elif name in ("no-index", "pre"):
                self.wanted.options.append((f"--{name}",))
        return tuple(hashes)

    def include(self, name: str, folder: str, into: list[Entry]) -> None:
        if "://" in name:
            self.wanted.unread.append(name)
            return
        path = os.path.normpath(os.path.join(folder, name))
        if (path, id(into)) in self.seen:
            return
        self.seen.add((path, id(into)))
        text = self.open_text(path)
        self.size += len(text)
        for number, line in _lines(text):
            self.lines += 1
            where = f"{path}:{number}"
            if self.size > MOST_BYTES or self.lines > MOST_LINES or len(self.seen) > MOST_FILES:
                limits = f"{MOST_BYTES >> 20} MiB, {MOST_LINES:,} lines or {MOST_FILES} files"
                raise UserError(f"the requirements are over the limit of {limits}", "Is it the right file?", where)
            if len(line) > _LONGEST_LINE:
                raise UserError(f"a line is over the limit of {_LONGEST_LINE:,} characters", None, where)
            line = re.sub(r"\$\{([A-Z0-9_]+)\}", lambda found: os.environ.get(found[1]) or found[0], line)
            start = options.start() if (options := re.search(r"(?:^|\s)-", line)) else len(line)
            try:
                words = shlex.split(line[start:])
            except ValueError as error:
                raise UserError(f"pip could not split this line ({error})", "correct its quotes", where) from None
            hashes = self.take(words, where, str(Path(path).parent), into)
            if start:
                into.append(entry(line[:start].strip(), where, hashes))
