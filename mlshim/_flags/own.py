"""Tells the process's own command line from the other lists that programs parse, and follows it between parsers.

Trainers slice and filter `sys.argv`, and pass one parser's leftovers to the next. All of that keeps the very same
string objects, while a list written in code, or a `sys.argv` that a test puts in place, has strings of its own.
"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Sequence

from mlshim._core import identity

_KERNEL = re.compile(r"(ipykernel_launcher|colab_kernel_launcher|ipykernel[/\\]__main__)(\.py)?$")

_argv: list[str] = getattr(sys, "argv", [])
_words = list(_argv)
_leftovers: list[str] | None = None


def remember() -> None:
    """Take `sys.argv` as it is now for the process's command line."""
    global _argv, _words, _leftovers
    _argv = getattr(sys, "argv", [])
    _words, _leftovers = list(_argv), None


def is_own(words: Sequence[str] | None) -> bool:
    """Whether these words come from the process's command line. None stands for `sys.argv[1:]`."""
    current = getattr(sys, "argv", [])[1:]
    words = current if words is None else list(words)
    # Only a service adds --job-dir, so a `sys.argv` that has it is the command line, however it was rebuilt.
    if words == current and identity.flag_value("job-dir"):
        return True
    if words in (_leftovers, _words[1:], _argv[1:]):
        return True
    return _share_a_flag(words, [*_words, *_argv])


def hand_on(leftovers: Sequence[str]) -> None:
    """Note what a partial parse left over, since the next parser may be given that."""
    global _leftovers
    _leftovers = list(leftovers)


def without_kernel_file(words: Sequence[str]) -> list[str]:
    """`words`, less the `-f FILE` that a notebook's kernel was started with. VS Code writes it `--f=FILE`."""
    launched = bool(_KERNEL.search(next(iter(getattr(sys, "argv", [])), "")))
    if launched or "ipykernel" in sys.modules:
        for at, word in enumerate(words):
            if str(word).partition("=")[0] in ("-f", "--f"):
                flag = words[at : at + (1 if "=" in word else 2)]
                file = word.partition("=")[2] or flag[-1]
                # nbconvert and papermill give the file a temporary name.
                if re.fullmatch(r"kernel-.*\.json", os.path.basename(file)) or (launched and flag[-1] in sys.orig_argv):
                    return [*words[:at], *words[at + len(flag) :]]
    return list(words)


def _share_a_flag(words: Sequence[object], others: Sequence[str]) -> bool:
    # Values do not count: `parse_args(["--model", args.model])` is a list written in code.
    flags = {id(word) for word in others if isinstance(word, str) and word.startswith("-") and len(word) > 1}
    return any(id(word) in flags for word in words)
