"""`mlshim run`."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys

from mlshim._cli.main import command_parser, job_dir_words
from mlshim._core import identity, settings
from mlshim._core.errors import UserError
from mlshim._supervisor import interpreter, parent, signals

_DESCRIPTION = """\
Run a trainer as Python would, with mlshim.install() called before its first line.

A light parent stays beside it. It forwards signals, warns when memory runs short, and reports
what a trainer cannot: a segfault, an abort, a kill, or a hang that holds the GIL. Reports go
to stderr and to <job dir>/mlshim/. The exit status is the trainer's own."""


def _parser() -> argparse.ArgumentParser:
    parser = command_parser(
        "run",
        _DESCRIPTION,
        usage="mlshim run [-h] (-m MODULE | SCRIPT) [ARGS ...]",
        examples=["mlshim run -m trainer.task --job-dir gs://my-bucket/job", "mlshim run train.py --epochs 3"],
    )
    parser.add_argument("-m", metavar="MODULE", help="the module to run, as with `python -m`")
    parser.add_argument("script", metavar="SCRIPT", nargs="?", help="the file to run")
    parser.add_argument("args", metavar="ARGS", nargs="*", help="passed to the trainer untouched, --help included")
    return parser


def _command(argv: list[str]) -> list[str]:
    """`-m MODULE ARGS` or `SCRIPT ARGS`. Not by argparse, which would act on the trainer's flags and drop its `--`."""
    job_dir = job_dir_words(argv)
    words = argv[len(job_dir) :]
    words = words[1:] if words[:1] == ["--"] else words
    if not words or words[0] in ("-h", "--help"):
        _parser().parse_args(words[:1])
        raise UserError("name the trainer: `mlshim run -m trainer.task ARGS` or `mlshim run train.py ARGS`")
    first, *rest = words
    if first.startswith("-m"):
        module, *rest = [first[2:], *rest] if first != "-m" else rest or [""]
        if not module or module.startswith("-"):
            raise UserError("-m needs the name of a module, as in `mlshim run -m trainer.task`")
        return ["-m", module, *_placed(job_dir, rest)]
    if first.startswith("-"):
        raise UserError(
            f"{first.partition('=')[0]} is not an option of `mlshim run`: put the trainer's flags after its name"
        )
    if not os.path.exists(first):
        if first in ("python", "python3"):
            raise UserError(f"leave out {first!r}: `mlshim run` takes its place")
        is_name = not first.endswith(".py") and all(part.isidentifier() for part in first.split("."))
        raise UserError(f"there is no file {first!r}" + (f": for a module, write `-m {first}`" if is_name else ""))
    return [first, *_placed(job_dir, rest)]


def _placed(job_dir: list[str], words: list[str]) -> list[str]:
    """Add a `--job-dir` that stood before `run`. A launcher passes on only what follows the program that it starts."""
    for at, word in enumerate(words):
        if word.endswith(".py") or word in ("-m", "--module"):
            later = words[at:]
            if identity.flag_value("job-dir", later):
                break
            end = at + later.index("--") if "--" in later else len(words)
            return [*words[:end], *job_dir, *words[end:]]
    return [*job_dir, *words]


def main(argv: list[str]) -> int:
    command = _command(argv)
    if settings.disabled():
        plain = [*interpreter.python(), *command]
        if os.name == "posix":
            os.execv(sys.executable, plain)
        return subprocess.call(plain)
    return signals.exit_as(parent.supervise(command))
