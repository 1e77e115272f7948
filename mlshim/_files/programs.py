"""`subprocess` for the shell's file tools, whose `gs://` arguments become local paths.

Any other program gets its words as they are, since it may speak `gs://` itself. A shell's string is never parsed.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence
from typing import Any

from mlshim._core import lifecycle
from mlshim._core.lexical import STARTS, spelled_out
from mlshim._files import borrowing, os_calls
from mlshim._mirror.stage import Stage

_URL = re.compile(rf"(--[\w-]+=|-[A-Za-z]|[io]f=|)((?:{'|'.join(STARTS)}).*)", re.DOTALL)

# How a program uses the word at a position: "r" reads it, "w" writes it, "w/" into it, and "a" may do anything.
Rule = Callable[[Sequence[str], int], str]


def _follows(words: Sequence[str], at: int, *options: str) -> bool:
    """Whether the word is the value of one of these options, in either spelling."""
    return words[at - 1] in options or words[at].startswith(tuple(f"{o}=" if o[:2] == "--" else o for o in options))


def _has_letter(words: Sequence[str], letters: str, *long: str) -> bool:
    return any(word in long or (re.fullmatch(r"-[A-Za-z0-9]+", word) and set(word) & set(letters)) for word in words)


def _output_after(*options: str) -> Rule:
    return lambda words, at: "w" if _follows(words, at, *options) else "r"


def _copy(others: str) -> Rule:
    def rule(words: Sequence[str], at: int) -> str:
        named = [each for each in range(1, len(words)) if _follows(words, each, "-t", "--target-directory")]
        target = (named or [each for each, word in enumerate(words) if word[:1] != "-"])[-1]
        minds_what_is_there = _has_letter(words, "nuib", "--no-clobber", "--update", "--backup")
        return others if at != target else "a" if minds_what_is_there else "w"

    return rule


def _tar(words: Sequence[str], at: int) -> str:
    flags = [f"-{words[1].lstrip('-')}" if words[1][:2] != "--" else words[1], *words[2:]]  # `tar czf` needs no dash.
    if _follows(words, at, "-C", "--directory"):
        return "w/" if _has_letter(flags, "x", "--extract", "--get") else "r"
    first = min(each for each in range(2, len(words) + 1) if each == len(words) or words[each][:1] != "-")
    is_archive = _follows(words, at, "--file") or re.fullmatch(r"-[A-Za-z]*f", flags[at - 2]) or at == first
    if is_archive and _has_letter(flags, "c", "--create") and "f" in "".join(flags[:at]):
        return "w"
    return "a" if is_archive and _has_letter(flags, "ru", "--append", "--update", "--delete") else "r"


def _compressor(words: Sequence[str], at: int) -> str:
    return "r" if _has_letter(words, "ctl", "--stdout", "--test", "--list") else "a"


_READERS = "cat zcat bzcat xzcat zstdcat head tail wc cut paste cmp diff md5sum sha1sum sha256sum sha512sum base64"
_RULES: dict[str, Rule] = {
    **dict.fromkeys(_READERS.split(), lambda words, at: "r"),
    **dict.fromkeys("gzip gunzip pigz bzip2 bunzip2 xz unxz".split(), _compressor),
    **dict.fromkeys(("sort", "shuf"), _output_after("-o", "--output")),
    "cp": _copy("r"),
    "mv": _copy("a"),
    "tar": _tar,
    "unzip": lambda words, at: "w/" if _follows(words, at, "-d") else "r",
    "dd": lambda words, at: "a" if words[at].startswith("of=") else "r",
    "tee": lambda words, at: "a" if _has_letter(words, "a", "--append") else "w",
}

_running: dict[Any, tuple[list[Stage], list[object]]] = {}


def start(original: Callable[..., None], self: Any, args: Sequence[Any], *rest: Any, **options: Any) -> None:
    """`Popen.__init__`, for a list that holds a URL."""
    words = [os.fsdecode(word) for word in args]
    rule = _RULES.get(os.path.basename(words[0]))
    if rule is None:
        return original(self, args, *rest, **options)
    stages: list[Stage] = []
    loans: list[Any] = []
    local = list(words)
    try:
        for at, word in enumerate(words):
            if at and (found := _URL.fullmatch(word)):
                local[at] = found[1] + _stand_in(spelled_out(found[2]), rule(words, at), stages, loans)
        original(self, local, *rest, **options)
    except BaseException:
        for stage in stages:
            stage.discard()
        raise
    self.args = args
    _running[self] = stages, loans
    lifecycle.on_ending(lifecycle.Phase.FILES, _at_ending)


def _stand_in(url: str, use: str, stages: list[Stage], loans: list[Any]) -> str:
    """A path that is missing there is missing here, and the program says so in its own way."""
    name = url.removesuffix("/.")
    if use == "r":
        try:
            loans.append(loan := borrowing.borrow(name))
        except FileNotFoundError:
            return os.path.join(os.devnull, url)
        return loan.path + url[len(name) :]
    is_folder = use == "w/" or (use == "w" and os_calls.isdir(name))
    stages.append(stage := Stage(name.rstrip("/") + "/" if is_folder else name, use[0]))
    return stage.path + url[len(name) :]


def finish(process: Any) -> None:
    """Once it has ended."""
    stages, _ = _running.pop(process, ((), ()))
    for stage in stages:
        if process.returncode:
            stage.cut_short(f"{os.path.basename(os.fsdecode(process.args[0]))} ended with status {process.returncode}")
        else:
            stage.upload()


def _at_ending(_: lifecycle.Ending) -> None:
    for process in list(_running):
        if process.poll() is not None:
            finish(process)


lifecycle.after_fork(_running.clear)
