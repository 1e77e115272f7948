"""Shows a process's output as it comes, without its secrets, and keeps the end of it."""

from __future__ import annotations

import contextlib
import os
import re
import select
import signal
import subprocess
import sys
import threading
import time

from mlshim._core import proc
from mlshim._core.secrets import redact
from mlshim._reports.output import KEPT, readable


def show(text: str) -> None:
    with contextlib.suppress(OSError, ValueError):  # Our reader may have gone, and the trainer must not block on that.
        sys.stderr.write(text)
        sys.stderr.flush()


def say(text: str) -> None:
    show(f"mlshim rehearse: {redact(text)}\n")


class Relay:
    def __init__(self, process: subprocess.Popen[bytes], prefix: str = "") -> None:
        self.process = process
        self.spoke = time.monotonic()
        self._tail = b""
        self._closing = False
        self._reader = threading.Thread(target=self._relay, args=(prefix,), daemon=True)
        self._reader.start()

    @property
    def output(self) -> str:
        return readable(self._tail)

    def _relay(self, prefix: str) -> None:
        assert self.process.stdout
        pending, in_key = b"", False
        with self.process.stdout as pipe:
            while True:
                closing = self._closing
                ready = select.select([pipe], [], [], 0.2)[0]
                data = os.read(pipe.fileno(), 65536) if ready else b""
                ended = not data and bool(ready or closing)
                if data:
                    self._tail, self.spoke = (self._tail + data)[-KEPT:], time.monotonic()
                # Whole lines only, so that replicas don't interleave and no secret is cut in two.
                *lines, pending = re.split(rb"(?<=[\r\n])(?!\n)|(?<=\n)", pending + data)
                if pending and (ended or len(pending) > KEPT):
                    lines, pending = [*lines, pending + b"\n"], b""
                for line in (line.decode(errors="replace") for line in lines):
                    # `redact` sees one line at a time, and a key has many.
                    in_key = in_key and bool(re.fullmatch(r"[\w+/=]+\s*", line))
                    if not in_key:
                        show(prefix + redact(line))
                    in_key = in_key or bool(re.search(r"BEGIN [A-Z ]*PRIVATE KEY-----\s*$", line))
                if ended:
                    return

    def close(self) -> None:
        """Kill the process and all that it has started."""
        running = proc.descendants(self.process.pid) if self.process.poll() is None else []
        # The group first and at once, or a shell would go on to its next line when its child dies.
        for pid in (-self.process.pid, *running):
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(pid, signal.SIGKILL)
        self.process.wait()
        self._closing = True
        self._reader.join(10)
