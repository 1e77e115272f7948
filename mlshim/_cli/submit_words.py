"""Reads `mlshim submit`'s command line: its own options, then the trainer and the trainer's words."""

from __future__ import annotations

import argparse
import os
import re
from collections.abc import Callable, Sequence

from mlshim._cli.main import command_parser, options_of
from mlshim._core import secrets
from mlshim._core.errors import UserError
from mlshim._jobspec.folder import TOKEN

_DESCRIPTION = """\
Run the trainer in this folder on Vertex AI, on any image with Python 3.10 or later. No Docker is needed.

The folder is packed with mlshim, checked and uploaded. The job installs the folder's requirements and starts the
trainer through `mlshim run`. Its log is shown as it comes, and then the verdict. Ctrl-C leaves the job running.

Exit status: 0 the job succeeded, 1 it did not or a check failed, 2 a mistake in the command or a refusal."""
_EXAMPLES = (
    "mlshim submit --region us-central1 --job-dir gs://my-bucket/job_1 --image python:3.12 train.py --epochs 3",
    "mlshim submit --region us-central1 --job-dir gs://my-bucket/job_2 --image python:3.12 \\",
    "    --machine g2-standard-24 --spot --secret HF_TOKEN=hf-token -m trainer.task",
)
_VARIABLE = r"[A-Za-z_][A-Za-z0-9_]*"
_SECRET = rf"({_VARIABLE})(?:=((?:projects/[\w.:-]+/secrets/)?[\w-]{{1,255}})(?:(?::|/versions/)([\w-]{{1,63}}))?)?"
_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def _number(least: int, most: int) -> Callable[[str], int]:
    def read(text: str) -> int:
        if re.fullmatch(r"[0-9]{1,9}", text) and least <= int(text) <= most:
            return int(text)
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least} to {most:,}")

    return read


def _duration(text: str) -> int:
    if (found := re.fullmatch(r"([0-9]{1,8}(?:\.[0-9]+)?)([smhd])", text)) and float(found[1]) * _UNITS[found[2]] >= 1:
        return round(float(found[1]) * _UNITS[found[2]])
    raise argparse.ArgumentTypeError(f"{text!r} is not a duration: write one such as 90m, 12h or 3d")


def _accelerator(text: str) -> tuple[str, int | None]:
    kind, colon, count = text.partition(":")
    return kind.upper().replace("-", "_"), _number(1, 1024)(count) if colon else None


def _project(text: str) -> str:
    if re.fullmatch(r"[a-z0-9][a-z0-9.:-]{0,99}", text):
        return text
    raise argparse.ArgumentTypeError(f"{text!r} is not a project's id or number, such as my-project")


def _variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals or not re.fullmatch(_VARIABLE, name):
        raise argparse.ArgumentTypeError("write NAME=VALUE")
    if holds_secret([text]):
        raise argparse.ArgumentTypeError(
            f"{name} looks like a secret, and all who can list jobs can read a job's variables. "
            "Keep it in Secret Manager, and name it there with `--secret`"
        )
    return name, value


def _secret(text: str) -> tuple[str, str]:
    # The word is never quoted, since the mistake may be that it is the secret itself.
    if not (found := re.fullmatch(_SECRET, text, re.ASCII)) or TOKEN.search(text):
        raise argparse.ArgumentTypeError("write VARIABLE=NAME[:VERSION], with the secret's name and not its value")
    variable, name = found[1], found[2] or found[1]
    if os.environ.get(variable) == name:
        raise argparse.ArgumentTypeError(f"that is the value of {variable}: give its name in Secret Manager")
    return variable, f"{name}/versions/{found[3] or 'latest'}"


def holds_secret(words: Sequence[str]) -> bool:
    line = " ".join(words)
    return secrets.redact(line) != line or bool(TOKEN.search(line))


def parser() -> argparse.ArgumentParser:
    usage = "mlshim submit --region REGION --job-dir URL --image IMAGE [OPTIONS] (SCRIPT | -m MODULE) [ARGS ...]"
    made = command_parser("submit", _DESCRIPTION, usage=usage, examples=_EXAMPLES)
    add = made.add_argument_group("the job").add_argument
    add("--region", required=True, help="such as us-central1")
    add("--job-dir", required=True, metavar="URL", help="a gs:// folder for the code, the reports and AIP_MODEL_DIR")
    add("--image", required=True, help="such as python:3.12, or one of your own in Artifact Registry")
    add("--project", type=_project, help="default: that of your credentials")
    add("--name", help="the name to display (default: the folder's and the trainer's)")
    add("--service-account", metavar="EMAIL", help="the account that the job runs as")
    add("--timeout", type=_duration, metavar="DURATION", help="such as 90m or 12h (default: the service's 7d)")

    add = made.add_argument_group("the machines").add_argument
    add("--machine", default="n1-standard-4", metavar="TYPE", help="such as g2-standard-8 (default: %(default)s)")
    add(
        "--accelerator",
        type=_accelerator,
        metavar="TYPE[:N]",
        help="such as NVIDIA_TESLA_T4:2, unless TYPE has its own",
    )
    add("--replicas", type=_number(1, 10_000), default=1, metavar="N", help="the number of machines")
    add("--disk", type=_number(100, 64_000), metavar="GB", help="each boot disk's size (default: the service's 100)")
    add("--spot", action="store_true", help="use Spot machines, which cost less and may be preempted")

    add = made.add_argument_group("the trainer").add_argument
    add("--requirements", metavar="FILE", help="default: requirements.txt, or else pyproject.toml or setup.py")
    add("--env", type=_variable, action="append", default=[], metavar="NAME=VALUE", help="set a variable")
    add(
        "--secret",
        type=_secret,
        action="append",
        default=[],
        metavar="VARIABLE=NAME",
        help="set one from Secret Manager",
    )
    add("--torchrun", action=argparse.BooleanOptionalAction, help="default: for PyTorch on several GPUs or machines")

    add = made.add_argument_group("the submission").add_argument
    add("--dry-run", action="store_true", help="print the CustomJob as JSON, and send and run nothing")
    add("--rehearse", action="store_true", help="run it on this machine first, and submit only if that passes")
    add("--bucket", action="append", default=[], metavar="NAME=DIR", help="for --rehearse, serve DIR as gs://NAME")
    add("--no-check", action="store_true", help="submit whatever the check of the image and the imports says")
    add("--no-follow", action="store_true", help="print the job's name and return")
    return made


def read(argv: Sequence[str]) -> argparse.Namespace:
    """With `entry` and `args`, which argparse never sees: it would act on the trainer's flags and drop its `--`."""
    own = parser()
    valued = {flag for flag, takes_value in options_of(own).items() if takes_value}
    words, end = list(argv), 0
    for at, word in enumerate(words):
        if not word.isascii() and re.search("[\ud800-\udfff]", word):
            raise UserError(f"word {at + 1} is not UTF-8, which is all that the service takes", "pass it in a file")
    while end < len(words) and words[end].startswith("-") and words[end] not in ("-m", "--"):
        flag, equals, value = words[end].partition("=")
        words[end] = (flag := flag[:2] + flag[2:].replace("_", "-")) + equals + value
        if flag not in options_of(own):
            raise UserError(f"{flag[:80]} is not an option of `mlshim submit`", _advice(flag, own))
        end += 2 if flag in valued and not equals else 1
    options, rest = own.parse_args(words[:end]), words[end:]
    rest = rest[1:] if rest[:1] == ["--"] else rest
    rest = rest[1:] if rest[:1] in (["python"], ["python3"]) else rest
    size = 2 if rest[:1] == ["-m"] else 1
    if len(rest) < size:
        raise UserError("name the trainer after the options, as in `train.py ARGS` or `-m trainer.task ARGS`")
    if options.dry_run and options.rehearse:
        raise UserError(
            "--dry-run runs nothing", "to rehearse and not submit, write `mlshim rehearse mlshim submit ...`"
        )
    if options.bucket and not options.rehearse:
        raise UserError(
            "--bucket serves a folder to --rehearse, and uploads nothing", "add --rehearse, or leave it out"
        )
    options.entry, options.args = tuple(rest[:size]), tuple(rest[size:])
    return options


def _advice(flag: str, own: argparse.ArgumentParser) -> str:
    from mlshim._flags.grammar import probably_meant

    meant = probably_meant(flag[:80], tuple(options_of(own)))
    return f"did you mean {meant}?" if meant else "put the trainer's flags after its name"
