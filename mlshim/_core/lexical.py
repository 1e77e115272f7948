"""`os.path`'s text operations for `gs://` paths. `install()` loads this module, so it imports nothing heavy."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

from mlshim._core import settings

PREFIX = "gs:/"  # One slash, since an unpatched pathlib or normpath collapses the two.
MOUNT = "/gcs/"
STARTS = (PREFIX, MOUNT) if settings.stands_in_for_mount() else (PREFIX,)
"""How a path into a bucket begins, in this process."""
_BYTES_STARTS = tuple(start.encode() for start in STARTS)
LOCAL_FOLDER = "gs:"  # What the kernel takes the start of a URL for.

DESCRIPTORS: dict[int, Any] = {}
"""The drafts behind `os.open`'s descriptors. Kept here so that asking about a local descriptor loads no storage."""


def is_gs(path: Any) -> bool:
    """False for anything that is no path: the function that was given it can then say so in its own words."""
    if not isinstance(path, (str, bytes)):
        if not hasattr(type(path), "__fspath__"):
            return False
        try:
            path = os.fspath(path)
        except Exception:
            return False
    return path.startswith(STARTS if isinstance(path, str) else _BYTES_STARTS)


def mentions_gs(text: str) -> bool:
    return any(start in text for start in STARTS)


def is_mounted(text: str) -> bool:
    """Whether it names an object as Vertex AI's mount does, and mlshim stands in for that."""
    return MOUNT in STARTS and text.startswith(MOUNT)


def like(path: Any, text: str) -> Any:
    """Results are bytes where the argument was, as in `os`, and under `/gcs` where it was."""
    if MOUNT in STARTS and text.startswith("gs://") and is_mounted(os.fsdecode(path)):
        text = MOUNT + text[len("gs://") :]
    return os.fsencode(text) if isinstance(os.fspath(path), bytes) else text


def spelled_out(text: str) -> str:
    """`gs:/b` and `/gcs/b` as `gs://b`, and any other text as it is."""
    if is_mounted(text):
        return f"gs://{text[len(MOUNT) :]}"
    return f"gs://{text[4:]}" if text[:4] == PREFIX and text[4:5] != "/" else text


def _segments(path: Any) -> list[str]:
    kept: list[str] = []
    for segment in os.fsdecode(path)[4:].split("/"):
        if segment == "..":
            del kept[max(1, len(kept) - 1) :]  # Nothing is above the bucket.
        elif segment not in ("", "."):
            kept.append(segment)
    return kept


def normpath(path: Any) -> Any:
    return like(path, "gs://" + "/".join(_segments(path)))


def tidy(text: str) -> str:
    """`normpath`, except that a path which can only mean a folder still ends in a slash."""
    return normpath(text) + ("/" if text.endswith(("/", "/.", "/..")) else "")


def commonpath(paths: Iterable[Any]) -> Any:
    paths = list(paths)
    if not all(map(is_gs, paths)):
        raise ValueError("Can't mix local and gs:// paths")
    shared = os.path.commonprefix([_segments(path) for path in paths])  # noqa: RUF071 (lists compare by segment)
    return like(paths[0], "gs://" + "/".join(shared))


def from_last_url(parts: Any) -> Any:
    """The parts of a join that count: like an absolute path, a URL cancels what came before it."""
    for position in range(len(parts) - 1, 0, -1):
        if is_gs(parts[position]):
            return parts[position:]
    return parts
