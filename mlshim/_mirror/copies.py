"""Local copies for native readers that keep a path open, or open it again and again."""

from __future__ import annotations

import os
import threading
import weakref

from mlshim._core import lexical, lifecycle
from mlshim._core.urls import AnyPath, Url
from mlshim._mirror import view
from mlshim._mirror.locating import locate
from mlshim._mirror.stage import Stage
from mlshim._storage import folders
from mlshim._storage.store import MIB

_KEPT_BYTES = 2048 * MIB
_KEPT_FILES = 256


class Copy:
    """The local file lasts for as long as this object does."""

    def __init__(self, path: str, stage: Stage | None = None) -> None:
        self.path, self.size = path, os.path.getsize(path)
        self.discard = weakref.finalize(self, stage.discard) if stage else lambda: None

    def keep_for(self, user: object) -> None:
        weakref.finalize(user, id, self)


# A data loader may open one file for each sample, so the latest copies outlive their users. Oldest first.
_recent: dict[tuple[Url, int, int], Copy] = {}
_alive: weakref.WeakValueDictionary[tuple[Url, int, int], Copy] = weakref.WeakValueDictionary()
_lock = threading.RLock()


def local_copy(path: AnyPath) -> Copy:
    """A copy of the object as it is now. It must not be written to."""
    path = view.readable(path)
    if not lexical.is_gs(path):
        return Copy(path)
    store, url = locate(path)
    entry = folders.file_entry(store, url)
    if entry is None:
        raise folders.why_no_file(store, url)
    key = (url, entry.generation, entry.mtime_ns)
    copy = _alive.get(key)
    if copy is None or not os.path.exists(copy.path):  # A forked worker's parent may have removed it.
        stage = Stage(path, "r")
        copy = _alive[key] = Copy(stage.path, stage)
        lifecycle.on_ending(lifecycle.Phase.FILES, _discard_all)
    with _lock:
        for stale in [each for each in _recent if each[0] == url]:
            del _recent[stale]
        while len(_recent) >= _KEPT_FILES or (_recent and sum(each.size for each in _recent.values()) > _KEPT_BYTES):
            del _recent[next(iter(_recent))]
        _recent[key] = copy
    return copy


def _discard_all(_: lifecycle.Ending) -> None:
    for copy in list(_alive.values()):
        copy.discard()


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


lifecycle.after_fork(_renew_lock)
