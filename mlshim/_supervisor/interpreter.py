"""Commands that start this Python again."""

import subprocess
import sys

from mlshim._core.settings import TOOL


def python() -> list[str]:
    """This interpreter, with the options that it was given, such as -O and -W."""
    return [sys.executable, *subprocess._args_from_interpreter_flags()]  # type: ignore[attr-defined]


def python_running(code: str) -> list[str]:
    """A command that runs our code. `-c` puts the working folder first, where a `queue.py` would shadow ours."""
    start = f"import os, sys; sys.path.sort(key=lambda folder: not folder); os.environ[{TOOL!r}] = str(os.getpid())"
    return [*python(), "-c", f"{start}; {code}"]
