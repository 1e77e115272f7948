"""When the write area is looked at: every second, after a subprocess, and at the end."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Callable

from mlshim._core import identity, lifecycle, scratch
from mlshim._core.threads import Role, start_thread
from mlshim._mirror import write_area

_LEAST_SECONDS = 1.0
_OUTPUT_VARIABLES = ("AIP_MODEL_DIR", "AIP_CHECKPOINT_DIR", "AIP_TENSORBOARD_LOG_DIR")

_pid = 0


def start() -> Callable[[], None] | None:
    """Only under `mlshim run` or in a job: a laptop's folder gets no link that was not asked for."""
    global _pid
    wanted = scratch.SHARED in os.environ or identity.inside_job()
    if not (wanted and lifecycle.is_main_process() and write_area.join()):
        return None
    make_known_folders(identity.arguments())
    if _pid != os.getpid():
        _pid = os.getpid()
        start_thread(_run, "sweeps", Role.DISPATCH)
    lifecycle.on_ending(lifecycle.Phase.FILES, _at_ending)
    return _stop


def make_known_folders(words: list[str]) -> None:
    """The top of each bucket that these words name, and the folders that the service has given to the job."""
    for bucket in re.findall(r"gs://[a-z0-9][\w.-]*(?=/)", " ".join(words)):
        write_area.make_folder(bucket)
    for folder in (identity.job_dir(words), *map(os.environ.get, _OUTPUT_VARIABLES)):
        write_area.make_folder(folder)


def sweep(*, ended_well: bool = True, even_if_open: bool = False, since_ns: int = 0) -> None:
    written = write_area.unstored(folder) if (folder := write_area.path()) else {}
    if files := {file: stamp for file, stamp in written.items() if write_area.changed_ns(stamp) >= since_ns}:
        from mlshim._mirror import discovered

        discovered.collect(files, ended_well=ended_well, even_if_open=even_if_open)


def _run() -> None:
    before: dict[str, str] = {}
    while _pid and lifecycle.ending() is None and (folder := write_area.path()):
        started = time.thread_time()
        now = write_area.unstored(folder)
        pause = max(_LEAST_SECONDS, 1000 * (time.thread_time() - started))
        # One that has only just been closed may be about to get its real name, or its writer's bad status.
        if still := {file: stamp for file, stamp in now.items() if before.get(file) == stamp}:
            from mlshim._mirror import discovered

            discovered.collect(still)
        before = now
        time.sleep(pause)


def _stop() -> None:
    global _pid
    if _pid == os.getpid():
        _pid = 0
        sweep()
        write_area.leave()


def _at_ending(how: lifecycle.Ending) -> None:
    if _pid == os.getpid():
        sweep(ended_well=how.kind == "exit")
        if how.kind in ("preempted", "aborted"):
            _at_last()


def _at_last() -> None:
    """Under `mlshim run` the parent takes what is still open, once it knows the status."""
    if _pid == os.getpid():
        sweep(ended_well=False, even_if_open=scratch.SHARED not in os.environ and write_area.is_last())
        write_area.leave()


lifecycle.after_exit_handlers(_at_last)
