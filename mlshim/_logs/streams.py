"""Entries as one-line JSON on stdout, in the form that the platform's logging agent reads, and notices on stderr."""

from __future__ import annotations

import contextlib
import json
import sys
from collections.abc import Iterable, Mapping

from mlshim._core import notices

_ATOMIC = 4096  # A pipe keeps writes up to this size whole, whoever else writes to it.
_PATIENCE = 1.0


def _structured(line: bytes, labels: Mapping[str, str]) -> str:
    entry = json.loads(line)
    payload = entry["jsonPayload"]
    shown = {"severity": entry["severity"], "message": payload.pop("message"), "time": entry["timestamp"]}
    # The agent would take a field of one of these names for the entry's own.
    shown |= {f"{key}_" if key in ("severity", "time", "timestamp") else key: value for key, value in payload.items()}
    shown["logging.googleapis.com/insertId"] = entry["insertId"]
    if "sourceLocation" in entry:
        shown["logging.googleapis.com/sourceLocation"] = entry["sourceLocation"]
    if labels := {**labels, **entry.get("labels", {})}:
        shown["logging.googleapis.com/labels"] = labels
    return json.dumps(shown) + "\n"  # ASCII, so that it does not matter how stdout is encoded.


def show(lines: bytes, labels: Mapping[str, str]) -> None:
    """Print one record's entries from the trainer's own thread, in order with what the trainer prints."""
    with contextlib.suppress(OSError, ValueError, AttributeError, RuntimeError):  # Closed, absent or re-entered.
        sys.stdout.write("".join(_structured(line, labels) for line in lines.splitlines()))
        sys.stdout.flush()


def echo(lines: Iterable[bytes], labels: Mapping[str, str]) -> bool:
    """Print entries from any thread. False where stdout did not take them all."""
    # Not through sys.stdout: a daemon thread that holds its lock at shutdown makes the interpreter abort.
    waiting = b""
    for line in lines:
        try:
            text = _structured(line, labels).encode()
        except (ValueError, KeyError, TypeError):  # The journal was damaged; show what is left of the line.
            text = line.rstrip(b"\n") + b"\n"
        if len(waiting) + len(text) > _ATOMIC:
            if not notices.write(1, waiting, _PATIENCE):
                return False
            waiting = b""
        waiting += text
    return notices.write(1, waiting, _PATIENCE)


def complain(text: str) -> None:
    """Tell stderr, and not a logger: these are the notices that logging itself is in trouble."""
    notices.say(f"mlshim: {text}\n", _PATIENCE)
