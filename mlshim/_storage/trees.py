"""Listing many folders of one tree with few requests."""

from __future__ import annotations

import itertools
import time

from mlshim._core.urls import Url
from mlshim._storage import changes
from mlshim._storage.store import PAGE, Entry, Store

_HOLD_SECONDS = 10.0


class TreeLister:
    """Answers for folders that are visited in order from one page of a flat listing, where that covers several."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._folders: dict[str, dict[str, Entry]] = {}
        """The folders that the page covers whole, by their full names."""
        self._too_large: set[Url] = set()
        self.asked_at = self._page_at = 0.0
        """When the listing behind the last answer began."""

    def __enter__(self) -> TreeLister:
        changes.listeners.append(self._forget)
        return self

    def __exit__(self, *_: object) -> None:
        changes.listeners.remove(self._forget)

    def children(self, folder: Url, *, siblings_to_come: int = 0) -> list[Entry]:
        if time.monotonic() - self._page_at > _HOLD_SECONDS:
            self._folders = {}
        parent = folder.parent()
        worth_it = siblings_to_come > 1 and self._store.versioned and parent not in self._too_large
        if folder.name not in self._folders and worth_it:
            self._fetch(parent, folder.basename + "/")
            if folder.name not in self._folders:
                self._too_large.add(parent)
        if (found := self._folders.pop(folder.name, None)) is not None:
            self.asked_at = self._page_at
            return list(found.values())
        self.asked_at = time.monotonic()
        return list(self._store.list(folder))

    def _fetch(self, parent: Url, start: str) -> None:
        self._page_at = time.monotonic()
        try:
            entries = list(itertools.islice(self._store.list(parent, recursive=True, start=start), PAGE))
        except PermissionError:
            return
        found: dict[str, dict[str, Entry]] = {}
        for entry in entries:
            *above, last = entry.name.split("/")
            folder = parent.name
            for name in above:
                inside = found.setdefault(folder, {})
                if name + "/" not in inside:
                    inside[name + "/"] = Entry(name + "/")
                folder += name + "/"
            found.setdefault(folder, {})[last] = Entry(last, entry.size, entry.mtime_ns, entry.generation)
        found.pop(parent.name, None)
        self._folders = found
        if len(entries) == PAGE:
            self._forget(parent.child(entries[-1].name), True)

    def _forget(self, url: Url, _: bool) -> None:
        """The page does not speak for the folders that hold this name."""
        for end, letter in enumerate(url.name):
            if letter == "/":
                self._folders.pop(url.name[: end + 1], None)
