"""Known causes of failure, recognised in plain text: a traceback, or any trainer's output.

To add one, add a row to CAUSES and a case to tests/watch/test_causes.py.
"""

from __future__ import annotations

import enum
import re
from collections.abc import Callable
from dataclasses import dataclass

from mlshim._reports import import_errors, peers, statuses
from mlshim._reports.report import Report
from mlshim.findings import Finding

_Explain = Callable[["re.Match[str]"], tuple[str, str]]


class Kind(enum.IntEnum):
    """How much a cause says about where the trouble began. The lowest says most."""

    FAULT = 0
    """It began in this process. So did any error that no row knows."""
    LOST_PEER = 1
    """Another rank, task or worker ended first, or never came."""
    SUMMARY = 2
    """A launcher's word that one of its processes failed, or that it was told to stop them."""


@dataclass(frozen=True)
class Cause:
    name: str
    pattern: str
    """Looked for in the whole text, where `^` and `$` stand for the ends of any line."""
    explain: _Explain
    """Gives the cause, as a clause, and the fix."""
    can_crash: bool = False
    """Whether it can end a process by a signal. A missing module, say, cannot, whatever was printed."""
    kind: Kind = Kind.FAULT


def _says(cause: str, fix: str) -> _Explain:
    """Fixed text, in which `{name}` stands for the pattern's group of that name."""
    return lambda match: (cause.format(**match.groupdict()), fix.format(**match.groupdict()))


def _missing_module(match: re.Match[str]) -> tuple[str, str]:
    return import_errors.explain_missing(match["module"], match.string[: match.start()])


def _refused_flag(match: re.Match[str]) -> tuple[str, str]:
    # Only the names: the values may be secret.
    flags = re.findall(r"(?<![\w-])--?[A-Za-z][\w-]*", match["rest"]) or [
        f"--{name}" for name in re.findall(r"^ ?'([\w-]+)'", match["rest"])
    ]
    return (
        f"the trainer's parser refused {', '.join(dict.fromkeys(flags)) or 'an argument'}",
        "Correct the flag if it is mistyped, or declare it. For flags that the service adds, use "
        "`mlshim.parse_args(parser)` in place of `parser.parse_args()`, or start the trainer through `mlshim run`.",
    )


# Where two rows match one line, the first wins.
CAUSES = (
    Cause(
        "local-only-path",
        # The words of the system, HDF5, pandas, PyTorch and NumPy. mlshim says "No such object" for a missing one.
        r"(?:No such file or directory(?:: b?|, |\.? )?['\"]?|"
        r"[Uu]nable to (?:synchronously )?(?:open|create) file.{0,60}?|"
        r"non-existent directory: '|Parent directory |(?:FileNotFoundError|OSError): (?=\S+ not found))"
        r"(?:[^\s'\"]*/)?gs:/",
        _says(
            "a gs:// path was given to code that knows only local files",
            "Call `mlshim.install()` first, or start the trainer through `mlshim run`. Or open it with "
            "`mlshim.gfile_open`, and give native code the local path from `with mlshim.staged(path) as local:`.",
        ),
    ),
    Cause(
        "no-gs-scheme",
        r"File system scheme 'gs' not implemented",
        _says(
            "this TensorFlow has no gs:// support",
            "Give it the local path from `with mlshim.staged(path) as local:`, or install TensorFlow's Linux build.",
        ),
    ),
    Cause(
        "protobuf",
        r"Descriptors cannot (?:not )?be created directly|object has no attribute 'GetPrototype'|"
        r"Protobuf Gencode/Runtime|cannot import name '\w+' from 'google\.protobuf",
        _says(
            "the installed protobuf does not fit TensorFlow, or another library's generated code",
            "Pin the image's own protobuf in `install_requires` in setup.py, so that pip leaves it alone: "
            "'protobuf==3.20.3' for the TensorFlow 2.17 image, with 'google-cloud-storage' and "
            "'google-cloud-logging' beside it. `mlshim doctor` shows the conflict.",
        ),
        can_crash=True,
    ),
    Cause("missing-module", r"(?:ModuleNotFound|Import)Error: No module named '(?P<module>[\w.]+)'", _missing_module),
    Cause(
        "no-main-module",
        r"python[\w.]*: (?:No module named|Error while finding module specification for) '?(?P<module>[\w.]+)",
        _says(
            "the module to run, {module}, was not found",
            "Check its name, that its folder has an __init__.py, and that setup.py lists the package.",
        ),
    ),
    Cause(
        "relative-import",
        r"ImportError: attempted relative import with no known parent package",
        _says("a file inside a package was run as a script", "Run it as a module: `-m package.module`."),
    ),
    Cause(
        "python2-code",
        r"SyntaxError: (?:Missing parentheses in call to|multiple exception types must be)|"
        r"NameError: name '(?:xrange|unicode|basestring|long|raw_input|unichr|execfile)' is not defined|"
        r"'dict' object has no attribute '(?:iteritems|iterkeys|itervalues|has_key)'",
        _says(
            "this is Python 2 code, and the job runs Python 3",
            "Port the line shown: print(x), `except E as e`, range, str, dict.items().",
        ),
    ),
    Cause(
        "tensorflow1-code",
        r"module 'tensorflow' has no attribute '(?P<name>Session|placeholder|app|flags|gfile|logging|ConfigProto|"
        r"RunOptions|get_variable|variable_scope|global_variables_initializer|reset_default_graph)'",
        _says(
            "tf.{name} belongs to TensorFlow 1",
            "Write `import tensorflow.compat.v1 as tf`, then call `tf.disable_v2_behavior()`.",
        ),
    ),
    Cause(
        "refused-flag",
        r"(?:error: unrecognized arguments:|ArgumentError: unrecognized arguments:|Unknown command line flag|"
        r"[Ee]rror: [Nn]o such option:?)(?P<rest>.*)",
        _refused_flag,
    ),
    Cause(
        "flag-value",
        r"(?:: error: argument|ArgumentError: argument|Flags parsing error: flag|Error: Invalid value for) "
        r"'?(?P<flag>-[\w/-]+)",
        _says(
            "the trainer's parser refused the value of {flag}",
            "Correct the value. Tuning sends whole numbers as 128.0, which `mlshim.parse_args(parser)` accepts.",
        ),
    ),
    Cause(
        "missing-flag",
        r": error: the following arguments are required: (?P<flags>.+)",
        _says(
            "the trainer's parser requires {flags}",
            "Put the trainer's own flags after the bare `--` of the gcloud command, or in `--args` on Vertex AI.",
        ),
    ),
    Cause(
        "master-not-chief",
        r"Disallowed task type found in cluster spec.*master|Unrecognized task_type: master|"
        r"(?:Unexpected `task_type`|no id for task_type) 'master'",
        _says(
            "the cluster in TF_CONFIG says `master` where the strategy needs `chief`",
            "Submit with `--use-chief-in-tf-config=true` (useChiefInTfConfig), or rename `master` to `chief` in "
            "TF_CONFIG's cluster and task before the strategy is made.",
        ),
    ),
    Cause("lost-peer", peers.PATTERN, peers.explain, kind=Kind.LOST_PEER),
    Cause(
        "cupti",
        r"(?i)CUPTI_ERROR_\w+|cupti\w+: error \d+|(?:could not|couldn't|cannot|failed to) .{0,80}cupti|"
        r"libcupti\S*: cannot open|Check failed: .*cupti|cupti\S*\] Check failed",
        _says(
            "GPU tracing needs NVIDIA's CUPTI library, which is missing or unusable",
            "Pass `options=mlshim.run_options()` in place of FULL_TRACE, or use `mlshim.profile(logdir)`: both check "
            "first. `mlshim doctor` says what is wrong with the library.",
        ),
        can_crash=True,
    ),
    Cause(
        "failed-check",
        r"(?:^F\d{4} [\d:.]+ +\d+|^F|: F) (?P<place>\S+:\d+)\] (?P<message>.{1,200})",
        _says(
            "a TensorFlow CHECK failed at {place}: {message}",
            "Native code was given something that it cannot handle, often a negative or empty shape. Check the "
            "inputs of the call at the end of the Python stack. A retry will fail the same way.",
        ),
        can_crash=True,
    ),
    Cause(
        "gpu-memory",
        r"OOM when allocating tensor|CUDA out of memory|RESOURCE_EXHAUSTED: Out of memory",
        _says("a tensor did not fit in the device's memory", "Use a smaller batch, or mixed precision."),
    ),
    Cause(
        "memory-error",
        r"^[\w.]*MemoryError\b|instance of 'std::bad_alloc'",
        _says("an allocation was larger than the memory left", statuses.LESS_MEMORY),
        can_crash=True,
    ),
    Cause(
        "disk-full",
        r"No space left on device",
        _says("a local disk is full", "Write large files to the bucket, or submit with a larger boot disk."),
    ),
)


def kind_of(known_cause: str | None) -> Kind:
    """The kind of a report's `known_cause`, or of a finding's `check`."""
    return next((cause.kind for cause in CAUSES if cause.name == known_cause), Kind.FAULT)


def diagnose(text: str) -> list[Finding]:
    """The known causes in `text`, the latest first, since what ended a process is what it printed last.

    A finding's `check` is its row's name. Files that tracebacks name are looked at, if they are still there.
    """
    by_line: dict[int, tuple[Cause, re.Match[str]]] = {}
    for cause in CAUSES:
        if matches := list(re.finditer(cause.pattern, text, re.MULTILINE)):
            by_line.setdefault(text.count("\n", 0, matches[-1].start()), (cause, matches[-1]))
    latest_first = (by_line[line] for line in sorted(by_line, reverse=True))
    return [Finding(cause.name, "fail", *cause.explain(match)) for cause, match in latest_first]


def add_to(report: Report, text: str, *, fatal_signal: bool = False) -> None:
    """Give the report the latest known cause in `text`, if there is one."""
    possible = {cause.name for cause in CAUSES if cause.can_crash or not fatal_signal}
    if findings := [finding for finding in diagnose(text) if finding.check in possible]:
        report.known_cause, report.cause, report.fix = findings[0].check, findings[0].detail, findings[0].fix
