"""Warns when a trace taken on a GPU machine holds no GPU events, which TensorFlow passes over in silence."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mlshim._core import notices
from mlshim._profiling import check


def expected() -> bool:
    return check.verdict().gpus > 0


def review_step(run_metadata: Any) -> None:
    # A plain /device:GPU:0 row does not count: it holds the host's launches, and a software trace has it too.
    rows = [row.device for row in run_metadata.step_stats.dev_stats if row.node_stats]
    if not any("/stream:" in row or "/memcpy" in row for row in rows) and expected():
        _warn("timeline")


def review_profile(paths: Sequence[str]) -> None:
    """`paths` are the local .xplane.pb files of one profile."""
    if not paths or not expected():
        return
    try:
        if not any(map(_has_gpu_events, paths)):
            _warn("profile")
    except Exception as exc:  # The format is TensorFlow's own affair, and the profile is there either way.
        notices.warn_once(f"could not look for GPU events in the profile: {type(exc).__name__}: {exc}")


def _has_gpu_events(path: str) -> bool:
    from tensorflow.tsl.profiler.protobuf.xplane_pb2 import XSpace

    with open(path, "rb") as file:
        space = XSpace.FromString(file.read())
    # `space.errors` is no help: it stays empty when CUPTI has failed.
    return any(line.events for plane in space.planes if plane.name.startswith("/device:GPU:") for line in plane.lines)


def _warn(what: str) -> None:
    finding = check.verdict().finding
    if finding:
        why = (
            "CUPTI works, so either nothing ran on the GPU (see tf.config.list_physical_devices('GPU')), another "
            "profiler holds CUPTI, or a trace failed before the check: call mlshim.check_cupti() before the first."
        )
    else:
        why = f"The CUPTI check failed: {finding.detail}"
    notices.warn_once(f"this machine has a GPU, but the {what} holds no GPU events. {why}")
