"""Flags that the trainer's parser refused, or passed over in silence."""

from __future__ import annotations

from collections.abc import Iterator

from mlshim._flags.grammar import probably_meant
from mlshim._rehearsal.attempt import Replica
from mlshim._rehearsal.evidence import Evidence
from mlshim.findings import Finding

_ADDED = ("--job-dir", "--verbosity")
_TOLERATE = "use `mlshim.parse_args(parser)` in place of `parser.parse_args()`"


def findings(evidence: Evidence) -> Iterator[Finding]:
    for replica in evidence.replicas:
        if notes := replica.notes("flags"):
            declared = {name for note in notes for name in note["declared"]}
            used = {_plain(name) for note in notes for name in note["used"]}
            left = {name for note in notes for name in note["left"]}
            submitted = _submitted(replica)
            spelled_out = used - set(map(_plain, submitted))
            for flag in submitted:
                taken = flag in declared or _plain(flag) in used
                if any(note["tolerant"] for note in notes):  # mlshim may have dropped or rewritten the word.
                    taken = taken or (flag not in left and _plain(flag) in map(_plain, declared))
                    taken = taken or any(name.startswith(_plain(flag)) for name in spelled_out)
                if not taken and (finding := _judge(flag, declared, evidence)) is not None:
                    yield finding


def _plain(flag: str) -> str:
    return flag.replace("_", "-")


def _submitted(replica: Replica) -> list[str]:
    args = replica.task.pool.trainer.args
    names = (word.partition("=")[0] for word in (args[: args.index("--")] if "--" in args else args))
    return list(dict.fromkeys(name for name in names if name.startswith("--") and " " not in name))


def _judge(flag: str, declared: set[str], evidence: Evidence) -> Finding | None:
    # mlshim's own warning names the flags that it ignores, and is no refusal.
    refusal = any(words in evidence.last_words for words in ("unrecognized arguments", "Unknown command line flag"))
    refused = refusal and evidence.blame(flag, flag.lstrip("-"))
    did = "refused" if refused else "ignored"
    if other := next((name for name in declared if _plain(name) == _plain(flag)), None):
        detail = f"the trainer's parser {did} {flag}, which it spells {other}"
        evidence.blame(other)
        if not refused and flag != "--job-dir":  # A line that parses is not repaired.
            return Finding("flags", "fail", detail, f"Write {other}, or declare both spellings.")
        fix = f"Declare both spellings, or {_TOLERATE}." if flag in _ADDED else f"Write {other}, or {_TOLERATE}."
        return evidence.cured_by_run(Finding("flags", "fail", detail, fix))
    if flag in _ADDED:
        detail = f"the trainer's parser refused {flag}" + ", which the service adds" * (flag == "--job-dir")
        return (
            evidence.cured_by_run(Finding("flags", "fail", detail, f"Declare it, or {_TOLERATE}.")) if refused else None
        )
    if meant := probably_meant(flag, declared - {"--help"}, 0.7 if refused else 0.8):
        evidence.blame(meant)
        return Finding("flags", "fail", f"the trainer's parser {did} {flag}, which looks mistyped", f"Write {meant}.")
    detail = f"the trainer's parser {did} {flag}, which it does not declare"
    return Finding("flags", "fail" if refused else "warn", detail, "Leave it out of the command, or declare it.")
