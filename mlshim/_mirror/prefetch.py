"""Fetches the objects beside those being read, in the background of one process of the machine."""

from __future__ import annotations

import bisect
import contextlib
import os
import threading
import time
from collections import deque
from collections.abc import Iterator

from mlshim._core import lifecycle
from mlshim._core.threads import Role, run_all, start_thread
from mlshim._core.urls import Url, parse
from mlshim._mirror import area, copies, freshness, loaders, locks, pages
from mlshim._mirror.area import Area
from mlshim._storage.backends import client_store
from mlshim._storage.reader import download
from mlshim._storage.store import BATCH, MIB, PAGE, SMALL, Entry

_LEAST_AHEAD = 256 * MIB
_TIMES_READ = 4
_LARGE = MIB  # From here a copy saves time even if its reader must still ask whether it stands.
_ROUND = 256
_PAUSE_SECONDS = 0.1
_IDLE_PAUSES = 20

_largest: dict[str, int] = {}
"""By suffix, of what has been read. Nothing unlike that is fetched: a data set may lie beside checkpoints."""
_last: Url | None = None
_recent: deque[str] = deque(maxlen=1024)
_reads = 0
_next_try = 0.0
_running = threading.Lock()


def note_read(url: Url, size: int, *, listed: bool = False) -> None:
    """An object has been read whole, maybe on the word of a page."""
    global _last, _next_try, _reads
    if size < _LARGE and not listed and not freshness.is_relaxed():
        return
    place, suffix = area.current(), _suffix(url.name)
    _last, _largest[suffix] = url, max(size, _largest.get(suffix, 0))
    _reads += 1
    _recent.append(str(url))
    if not listed:
        pages.note_use(place, url, loaders.workers())
    if time.monotonic() >= _next_try and pages.ranges(place) and _running.acquire(blocking=False):
        _next_try = time.monotonic() + _PAUSE_SECONDS
        if not any(_unfinished(place)) or not start_thread(lambda: _run(place), "prefetch", Role.SIDE):
            _running.release()


def _suffix(name: str) -> str:
    suffix = os.path.splitext(name)[1]
    return suffix if suffix[1:].isalnum() and not suffix[1:].isdigit() else ""


def _unfinished(place: Area) -> Iterator[pages.Range]:
    """The pages that may hold more to fetch, from the last read onwards.

    Only those count of which half is likely to be read, going by their share of the recent reads. Otherwise a sparse
    sample of a large data set would pay for many objects that it never wants.
    """
    known, kinds, recent = pages.ranges(place), " ".join(sorted(_largest)), sorted(_recent.copy())
    to_come = max(loaders.samples(place), _TIMES_READ * _reads, 2 * PAGE)
    for where in sorted(known, key=lambda each: each.stop <= str(_last)):
        hits = bisect.bisect_left(recent, where.stop) - bisect.bisect_left(recent, where.start)
        if hits > 1 and place.noted(f"pages/{where.name}.fetched") != f"[{kinds}]":
            if 2 * (hits - 1) * to_come >= len(recent) * pages.length(place, where) > 0:
                yield where


def _run(place: Area) -> None:
    global _next_try
    try:
        with locks.held(place.file("pages", "prefetch.lock"), 0) as had:
            if had and not _fetch_all(place):
                _next_try = time.monotonic() + 60
    except OSError:  # The reader will meet it too, and can say so.
        _next_try = time.monotonic() + 60
    finally:
        _running.release()


def _fetch_all(place: Area) -> bool:
    """False once the cache is full."""
    while where := next(_unfinished(place), None):
        root, kinds = parse(where.tree).root, " ".join(sorted(_largest))
        wanted = [
            entry
            for entry in pages.entries(place, where)
            if not entry.is_folder and entry.size <= max(_LARGE, 4 * _largest.get(_suffix(entry.name), 0))
            if _suffix(entry.name) in _largest and copies.latest(place, area.key(root + entry.name)) != entry.generation
        ]
        wanted.sort(key=lambda entry: root + entry.name <= str(_last))
        pauses = 0
        while wanted:
            if not copies.fits(place, wanted[0].size):
                return False
            batch = _allowed(place, wanted)
            if batch:
                del wanted[: len(batch)]
                width = BATCH if max(entry.size for entry in batch) < SMALL // 4 else 2
                run_all(lambda entry: _fetch(place, Url(root, entry.name), entry), batch, width)  # noqa: B023
            elif (pauses := pauses + 1) > _IDLE_PAUSES or lifecycle.ending():
                return True
            else:
                time.sleep(_PAUSE_SECONDS)
        place.note(f"pages/{where.name}.fetched", f"[{kinds}]")
    return True


def _allowed(place: Area, wanted: list[Entry]) -> list[Entry]:
    figures = copies.ledger(place)
    room = max(_LEAST_AHEAD, _TIMES_READ * figures.read) - figures.ahead
    batch = []
    for entry in wanted[:_ROUND]:
        if (room := room - entry.size) < 0:
            break
        batch.append(entry)
    return batch


def _fetch(place: Area, url: Url, listed: Entry) -> None:
    key = area.key(url)
    with copies.claim(place, key, 0) as had, contextlib.suppress(FileNotFoundError):
        if not had or lifecycle.ending() or copies.latest(place, key) >= listed.generation:
            return
        if not copies.fits(place, listed.size):
            return
        snapshot, path = client_store().read(url), place.temporary()
        try:
            with open(path, "xb", buffering=0) as file:
                download(snapshot, file)
            copies.add(place, key, snapshot.entry.generation, path, ahead=True)
        finally:
            os.remove(path)


def _in_child() -> None:
    global _running, _next_try
    _running, _next_try = threading.Lock(), 0.0


lifecycle.after_fork(_in_child)
