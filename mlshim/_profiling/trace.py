"""Tracing a TensorFlow step or block, as far as the CUPTI check allows."""

from __future__ import annotations

import contextlib
import importlib
import os
from collections.abc import Iterator
from typing import Any

from mlshim._core import notices
from mlshim._profiling import check, events
from mlshim._profiling.recording import Recording, profiler_may_start


def run_options() -> Any:
    """`RunOptions` for `Session.run`: FULL_TRACE, or SOFTWARE_TRACE with a warning where the CUPTI check fails."""
    options_class = _tensorflow("run_options").compat.v1.RunOptions
    options = options_class(trace_level=options_class.FULL_TRACE)
    make_safe(options)
    return options


def traces_gpu(options: Any) -> bool:
    return bool(options.trace_level >= options.HARDWARE_TRACE)


def make_safe(options: Any, *, distributed: bool = False) -> None:
    """Check CUPTI if these `RunOptions` would use it, and lower their level where it has failed."""
    if not traces_gpu(options):
        return
    verdict = check.verdict()
    if verdict.finding:
        return
    # A distributed session collects a timeline for FULL_TRACE alone, and its other machines may be sound.
    if distributed and not verdict.dangerous:
        notices.warn_once(f"the trace will lack this machine's GPU.\n{verdict.finding}")
        return
    options.trace_level = options.SOFTWARE_TRACE
    notices.warn_once(f"tracing with SOFTWARE_TRACE, which leaves the GPU out.\n{verdict.finding}")


@contextlib.contextmanager
def profile(logdir: str | os.PathLike[str]) -> Iterator[None]:
    """Profile the block for TensorBoard, into a local or gs:// folder. The profile is saved even if the block raises.

    Where CUPTI would crash the process, the block runs unprofiled, with a warning.
    """
    recording = Recording(logdir)
    profiler = _tensorflow("profile").profiler.experimental
    if not profiler_may_start():
        yield
        return
    profiler.start(recording.folder)
    try:
        yield
    except BaseException:
        try:
            recording.save(profiler.stop)
        except Exception as exc:  # The trainer's own error is the one to raise.
            notices.warn(f"the profile was not saved: {exc}")
        raise
    recording.save(profiler.stop)


def save_timeline(run_metadata: Any, path: str | os.PathLike[str]) -> None:
    """Write a traced step to a local or gs:// file, as JSON for chrome://tracing or Perfetto."""
    from mlshim._core.urls import is_remote
    from mlshim._files.opening import gfile_open

    if not hasattr(run_metadata, "step_stats"):
        raise TypeError(f"save_timeline needs the RunMetadata given to Session.run, not {type(run_metadata).__name__}")
    if not run_metadata.step_stats.dev_stats:
        raise ValueError(
            "this RunMetadata holds no trace: run the step as "
            "sess.run(..., options=mlshim.run_options(), run_metadata=run_metadata)"
        )
    from tensorflow.python.client.timeline import Timeline

    text = Timeline(run_metadata.step_stats).generate_chrome_trace_format()
    if not is_remote(path) and "://" not in os.fsdecode(path):
        os.makedirs(os.path.dirname(os.path.abspath(path)), exist_ok=True)  # A bucket needs no folder made either.
    with gfile_open(path, "w", encoding="utf-8") as file:
        file.write(text)
    events.review_step(run_metadata)


def _tensorflow(needed_by: str) -> Any:
    try:
        return importlib.import_module("tensorflow")
    except ModuleNotFoundError as exc:
        if exc.name != "tensorflow":
            raise
        message = f"mlshim.{needed_by}() traces TensorFlow, which is not installed: pip install tensorflow"
        raise ModuleNotFoundError(message, name="tensorflow") from None
