"""Starts a trainer, and stays to say what it could not. Standard library only: a child does the uploads.

The trainer waits for whatever this module imports, so the rest of the parent is loaded after it has started.
"""

from __future__ import annotations

import contextlib
import os
import subprocess
import tempfile
from collections.abc import Sequence

from mlshim._core import parent_link, settings
from mlshim._core import scratch as _scratch
from mlshim._supervisor import signals as _signals
from mlshim._supervisor import tee as _tee
from mlshim._supervisor.interpreter import python_running

_START = "from mlshim._supervisor.child import main; main()"


def supervise(command: Sequence[str]) -> int:
    """Run `-m MODULE ARGS` or `SCRIPT ARGS`. Returns its exit status, or minus the signal that killed it."""
    for fd in range(3):
        with contextlib.suppress(OSError):
            os.fstat(fd)
            continue
        os.open(os.devnull, os.O_RDWR)  # Or one of our own files would take the closed stream's number.
    signals = _signals.Signals()
    scratch = os.environ[_scratch.SHARED] = tempfile.mkdtemp(prefix="mlshim-")
    link = parent_link.ParentLink(os.path.join(scratch, parent_link.FOLDER))
    os.mkdir(link.folder)
    settings.attempt()  # Fixed now, so that the trainer's files and ours share it.
    # Output that sits in a buffer is lost in a crash.
    env = {**os.environ, parent_link.VARIABLE: f"{os.getpid()}:{link.folder}", "PYTHONUNBUFFERED": "1"}
    tee = _tee.Tee()
    trainer = subprocess.Popen(
        [*python_running(_START), *command], stdout=tee.stdout, stderr=tee.stderr, env=env, close_fds=False
    )
    signals.hold()
    tee.start()
    from mlshim._supervisor.loop import Supervisor

    return Supervisor(trainer, command, link, tee, signals).run()
