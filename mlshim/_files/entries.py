"""What `os.stat` and `os.scandir` give for a bucket."""

from __future__ import annotations

import dataclasses
import itertools
import os
from typing import Any

from mlshim import fs
from mlshim._core.lexical import like
from mlshim._core.urls import AnyPath, Url
from mlshim._mirror import view
from mlshim._mirror.locating import locate
from mlshim._storage import folders
from mlshim._storage.store import Entry

_DATING_OBJECTS = 1000  # One page of a listing.
_EARLIEST_NS = 315_619_200 * 10**9  # 2 January 1980: zipfile refuses an earlier time.
_REMEMBERED_FOLDERS = 10_000

_emptied: dict[Url, None] = {}


def stat(path: str) -> os.stat_result:
    if pending := view.newest_writer(path):
        return os.stat(pending.draft.path)
    store, url = locate(path)
    entry = folders.file_entry(store, url)
    if entry is None:
        # Trainers pick their latest run by `getmtime`, so a folder takes the time of its newest object.
        inside = itertools.islice(store.list(url.as_folder(), recursive=True), _DATING_OBJECTS)
        times = [each.mtime_ns for each in inside]
        if not times and url.name and not view.writers_within(path):
            raise folders.why_no_file(store, url)
        entry = Entry("", mtime_ns=max([_EARLIEST_NS, *times]))
    return fs._stat_result(url, entry)


def note_removal(url: Url) -> None:
    """Remember that the folders above `url` existed, though they may have vanished with it."""
    _emptied.pop(url.as_folder(), None)
    while (url := url.parent()).name:
        _emptied[url] = None
    for oldest in list(itertools.islice(_emptied, max(0, len(_emptied) - _REMEMBERED_FOLDERS))):
        _emptied.pop(oldest, None)


def was_emptied(url: Url) -> bool:
    return url.as_folder() in _emptied


class DirEntry:
    """`os.DirEntry`. The listing already holds a file's size and time, so they cost no request."""

    def __init__(self, top: Any, folder: Url, entry: Entry) -> None:
        self._url, self._entry = folder.child(entry.name), entry
        self.name = like(top, entry.name.rstrip("/"))
        self.path = os.path.join(top, self.name)

    def __fspath__(self) -> Any:
        return self.path

    def __repr__(self) -> str:
        return f"<DirEntry {self.name!r}>"

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self._entry.is_folder

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return not self._entry.is_folder

    def is_symlink(self) -> bool:
        return False

    is_junction = is_symlink

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        if self._entry.is_folder or not self._entry.generation:
            return stat(str(self._url))
        return fs._stat_result(self._url, self._entry)

    def inode(self) -> int:
        return self.stat().st_ino


class Listing:
    """What `os.scandir` returns. Files that this process has open for writing are in it."""

    def __init__(self, path: AnyPath) -> None:
        store, url = locate(view.place(path))
        folder = url.as_folder()
        entries = {entry.name: entry for entry in store.list(folder)}
        for pending in view.writers_within(str(folder)):
            if name := "".join(pending.draft.url.name[len(folder.name) :].partition("/")[:2]):
                entries[name] = dataclasses.replace(entries.get(name, Entry(name)), generation=0)
        if not entries and url.name and not was_emptied(url):
            raise folders.why_no_folder(store, url)
        # A name may be both a file and a folder. As for `os.stat`, the file wins.
        names = [name for name in entries if name.strip("/") and not (name.endswith("/") and name[:-1] in entries)]
        names.sort(key=lambda name: name.rstrip("/"))
        self._entries = iter([DirEntry(os.fspath(path), folder, entries[name]) for name in names])

    def __iter__(self) -> Listing:
        return self

    def __next__(self) -> DirEntry:
        return next(self._entries)

    def close(self) -> None:
        self._entries = iter(())

    def __enter__(self) -> Listing:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
