"""When an earlier answer about an object may stand in for a request.

By default none may, except where the program could not tell: in a loader's worker, which reads ahead of it anyway, and
for the first `stat` of a name that a running walk has just given. Times are `time.monotonic`, which a machine shares.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator, Mapping
from typing import Literal

from mlshim._core import lifecycle, settings
from mlshim._core.urls import Url
from mlshim._mirror import area, loaders, pages, writeback
from mlshim._storage import changes, folders
from mlshim._storage.store import Entry, Store

Use = Literal["read", "stat"]

_LISTING_SECONDS = 60.0

_epoch = 0.0
_used: set[int] = set()
"""What this worker has read or asked about in that epoch. A repeat may be a program waiting for a change."""
_walked: dict[Url, tuple[Entry, float]] = {}


def is_relaxed() -> bool:
    return bool(settings.cache_ttl()) or loaders.in_worker()


def answer(url: Url, use: Use) -> Entry | None:
    """None means that the bucket must be asked. That an object is missing is never remembered."""
    global _epoch
    walked = _walked.pop(url, None) if use == "stat" else None
    ttl, in_worker = settings.cache_ttl(), loaders.in_worker()
    if not (walked or ttl or in_worker) or writeback.affects(url):
        return None
    place, key, now = area.current(), area.key(url), time.monotonic()
    changed = float(place.noted(f"notes/{key}") or 0)
    if walked and walked[1] > changed:
        return walked[0]
    since = now - ttl
    for kind in dict.fromkeys((use, "stat")) if ttl else ():
        if words := place.noted(f"notes/{key}.{kind}").split():
            if float(words[0]) > max(since, changed):
                return Entry(url.name, int(words[1]), int(words[2]), int(words[3]))
    if in_worker and (epoch := loaders.epoch(place)):
        if epoch != _epoch:
            _epoch = epoch
            _used.clear()
        if (mark := hash((key, use))) not in _used:
            _used.add(mark)
            since = min(since, max(epoch, now - _LISTING_SECONDS))
    listed = pages.look_up(place, url, since) if since < now else None
    return listed.entry if listed and listed.begun > changed else None


def learn(url: Url, use: Use, entry: Entry | None, asked: float) -> None:
    """The bucket has answered a request that began at `asked`."""
    place, key = area.current(), area.key(url)
    if settings.cache_ttl():
        if entry is None:
            place.remove(f"notes/{key}.read", f"notes/{key}.stat")
        else:
            other = place.noted(f"notes/{key}.{'stat' if use == 'read' else 'read'}").split()
            if other and int(other[3]) != entry.generation:
                place.remove(f"notes/{key}.read", f"notes/{key}.stat")
            place.note(f"notes/{key}.{use}", f"{asked} {entry.size} {entry.mtime_ns} {entry.generation}")
    pages.check(place, url, entry.generation if entry else 0, float(place.noted(f"notes/{key}") or 0))


def file_entry(store: Store, url: Url) -> Entry | None:
    """`folders.file_entry`, by these rules."""
    if not store.versioned or url.names_folder or writeback.affects(url):
        return folders.file_entry(store, url)
    if known := answer(url, "stat"):
        return known
    asked, entry = time.monotonic(), folders.file_entry(store, url)
    learn(url, "stat", entry, asked)
    if entry and is_relaxed():
        pages.note_use(area.current(), url, loaders.workers())
    return entry


@contextlib.contextmanager
def walking(files: Mapping[Url, Entry], asked: float) -> Iterator[None]:
    """While a walk rests at a folder, as `os.DirEntry` would."""
    _walked.update((url, (entry, asked)) for url, entry in files.items() if entry.generation)
    try:
        yield
    finally:
        for url in files:
            _walked.pop(url, None)


def _note_change(url: Url, _: bool) -> None:
    area.current().note(f"notes/{area.key(url)}", str(time.monotonic()))


changes.listeners.append(_note_change)
lifecycle.after_fork(_walked.clear)
lifecycle.after_fork(_used.clear)
