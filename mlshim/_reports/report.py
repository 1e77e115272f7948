"""A report as data, and its two forms: text for people and JSON for programs."""

from __future__ import annotations

import dataclasses
import json
import sys
import time
from dataclasses import dataclass, field
from typing import Any

import mlshim
from mlshim._core import identity, memory
from mlshim._core.secrets import redact

VERSION = 1
_LIBRARIES = ("tensorflow", "keras", "torch", "jax", "numpy", "protobuf", "google-cloud-storage")
_LONGEST_LINE = 400
_LONGEST_STACK = 70


@dataclass
class Report:
    kind: str
    """exception, thread-exception, exit, signal, out-of-memory, hang or preempted."""
    summary: str
    """What happened."""
    cause: str | None = None
    fix: str | None = None
    known_cause: str | None = None
    """The name of the row in the table of causes."""
    notes: list[str] = field(default_factory=list)
    stacks: list[dict[str, str]] = field(default_factory=list)
    """Each has a `title` and a `text`."""
    children: list[str] = field(default_factory=list)
    output: list[str] = field(default_factory=list)
    outcome: str = "ended"
    """The process "ended", was still "running" when this was written, or "recovered" later."""
    status: int | None = None
    """The exit status, or minus the signal's number."""
    time: float = field(default_factory=time.time)
    """When it happened; for a hang, when it was first reported."""
    task: str = field(default_factory=lambda: identity.attempt_name().rpartition(".")[0])
    name: str = field(default_factory=identity.attempt_name)
    """Its file name, before `.report`. A later report of the same name replaces it."""
    peak_memory: int | None = None
    versions: dict[str, str] = field(default_factory=dict)

    @property
    def headline(self) -> str:
        return f"{self.summary.rstrip('.:')}: {self.cause}" if self.cause else self.summary


def before_the_end(report: Report) -> Report:
    """An ending's report, for a process that then failed to exit. What ends it at last must not replace this."""
    notes = [*report.notes, "The process has not exited yet: its other threads or its clean-up are holding it."]
    return dataclasses.replace(report, name=f"{report.name}.{report.kind}", outcome="running", notes=notes)


def versions() -> dict[str, str]:
    from importlib import metadata

    found = {"python": sys.version.split()[0], "mlshim": mlshim.__version__}
    for name in _LIBRARIES:
        try:
            found[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return found


def _shorten(text: str, most_lines: int) -> str:
    lines = [line if len(line) <= _LONGEST_LINE else f"{line[:_LONGEST_LINE]}..." for line in text.splitlines()]
    if len(lines) > most_lines:
        head = most_lines // 3
        lines[head : head - most_lines] = [f"  ... {len(lines) - most_lines} lines left out ..."]
    # A file name that is not UTF-8 must not stop the report from being written.
    return "\n".join(lines).encode(errors="backslashreplace").decode()


def cleaned(report: Report) -> Report:
    """The report as it may be shown: redacted first, then cut, since half a secret would not be recognised."""

    def clean(text: str, most_lines: int = 12) -> str:
        return _shorten(redact(text), most_lines)

    def one_line(text: str) -> str:
        return clean(" ".join(redact(text).split()))

    return dataclasses.replace(
        report,
        summary=one_line(report.summary),
        cause=report.cause and one_line(report.cause),
        fix=report.fix and clean(report.fix),
        notes=[clean(note) for note in report.notes],
        stacks=[
            {"title": one_line(each["title"]), "text": clean(each["text"], _LONGEST_STACK)} for each in report.stacks
        ],
        children=clean("\n".join(report.children), 20).splitlines(),
        output=clean("\n".join(redact("\n".join(report.output)).splitlines()[-20:]), 20).splitlines(),
    )


def timestamp(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(seconds))


def as_text(report: Report) -> str:
    facts = [f"task {report.task}", timestamp(report.time)]
    if report.status is not None:
        facts.append(f"signal {-report.status}" if report.status < 0 else f"exit status {report.status}")
    if report.peak_memory:
        facts.append(f"peak memory {memory.size(report.peak_memory)}")
    sections = [(each["title"], each["text"]) for each in report.stacks]
    sections += [("Child processes", "\n".join(report.children)), ("Last output", "\n".join(report.output))]
    blocks = ["\n".join([f"mlshim: {report.headline}", *([f"Fix: {report.fix}"] if report.fix else []), *report.notes])]
    blocks += [f"{title}:\n  " + text.replace("\n", "\n  ") for title, text in sections if text]
    blocks.append(", ".join(facts) + "\n" + ", ".join(f"{name} {number}" for name, number in report.versions.items()))
    return "\n\n".join(blocks) + "\n"


def as_json(report: Report) -> str:
    return json.dumps({"version": VERSION, "headline": report.headline, **dataclasses.asdict(report)}, indent=2) + "\n"


def from_json(text: str | bytes) -> Report:
    """Raises ValueError for anything but a report of a version that this mlshim knows."""
    fields: Any = json.loads(text)
    if not isinstance(fields, dict) or "version" not in fields:
        raise ValueError("it is not an mlshim report")
    if fields["version"] != VERSION:
        raise ValueError(f"it has version {fields['version']!r}, and this mlshim reads {VERSION}: upgrade mlshim")
    # A field that is newer than the report takes its default. But these three defaults would describe the reader.
    present = {"time", "task", "name", *fields}
    try:
        report = Report(**{each.name: fields[each.name] for each in dataclasses.fields(Report) if each.name in present})
        as_text(report)
    except (KeyError, TypeError, AttributeError, OverflowError) as exc:
        raise ValueError(f"it is damaged ({type(exc).__name__}: {exc})") from exc
    return report
