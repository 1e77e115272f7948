"""Tries the driver and CUPTI in a child process.

In the trainer itself, a crash would end the job, `cuInit` would break later forks, and our subscription would take
the one place that TensorFlow's needs.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from typing import Any, Literal

_CHILD = os.path.join(os.path.dirname(__file__), "probe_child.py")
_FACTS = re.compile(r"^mlshim-probe (\{.*\})$", re.MULTILINE)


@dataclass(frozen=True)
class Probe:
    outcome: Literal["worked", "refused", "unloadable", "crashed", "hung", "not run"]
    what: str
    """What happened, as a phrase."""
    gpus: int = 0
    """Above zero once the driver has done its part, so that any fault is CUPTI's."""
    code: int | None = None

    @property
    def dangerous(self) -> bool:
        return self.gpus > 0 and self.outcome in ("crashed", "hung")


def probe(driver: str, cupti: str | None, seconds: float) -> Probe:
    """Count the GPUs and, if there are any, subscribe to `cupti`."""
    # -I and -S keep the image's sitecustomize, and the folder that the script is in, out of the child.
    command = [sys.executable or "", "-I", "-S", _CHILD, driver, *([cupti] if cupti else [])]
    try:
        status, output = _run(command, seconds)
    except OSError as exc:
        return Probe("not run", f"no child process could be started ({exc})")
    facts: dict[str, Any] = {}
    for line in _FACTS.findall(output):
        facts.update(json.loads(line))
    said = _FACTS.sub("", output).strip().rpartition("\n")[2][-200:]
    last_words = f', after printing "{said}"' if said else ""
    step, gpus, code = facts.get("step"), facts.get("gpus", 0), facts.get("code")
    if step is None:
        return Probe("not run", f"the child process did not get started{last_words}")
    if "finished" not in facts:
        if status is None:
            return Probe("hung", f"{step} did not return within {seconds:.0f} s", gpus)
        return Probe("crashed", f"{step} ended the process with {_ending(status)}{last_words}", gpus)
    if code is not None:
        return Probe("refused", f"{step} returned {facts['error'] or 'an error'} (code {code})", gpus, code)
    if "error" in facts:
        return Probe("unloadable", facts["error"], gpus)
    return Probe("worked", f"{step} succeeded", gpus)


def _run(command: list[str], seconds: float) -> tuple[int | None, str]:
    """The exit status, or None after the deadline, and the output."""
    # A file, since a pipe stays open for as long as any helper that the driver has started.
    with tempfile.TemporaryFile() as output:
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        try:
            status = child.wait(seconds)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            child.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(0.5)  # Not even SIGKILL ends a process that is stuck inside the driver.
        output.seek(0)
        return status, output.read().decode(errors="replace")


def _ending(status: int) -> str:
    try:
        return signal.Signals(-status).name
    except ValueError:
        return f"status {status}"
