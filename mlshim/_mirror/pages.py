"""Pages of a bucket's listing, fetched once for the machine where they spare more requests than they cost.

A page covers a range of names. Its file is searched, and few are held, so a worker's memory does not grow with the
data set. Its lines are `name CR size time generation`, since no name holds a line break.
"""

from __future__ import annotations

import bisect
import contextlib
import functools
import json
import os
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from mlshim._core import lifecycle
from mlshim._core.threads import Role, run_all, start_thread
from mlshim._core.urls import Url, parse
from mlshim._mirror import area, locks
from mlshim._mirror.area import Area
from mlshim._storage import retry
from mlshim._storage.store import BATCH, Entry

HOT = 16
"""A page is listed once it has had this many recent uses."""
_IDLE_EPOCHS = 3  # A training set's pages must outlast the epochs of the validation sets.
_AT_EPOCH_START = 64
_LIST_SECONDS = 10.0
_RECENT = 4096
_END = "\U0010ffff"


class Range(NamedTuple):
    """Of URLs."""

    start: str
    stop: str
    tree: str
    name: str


class Listed(NamedTuple):
    entry: Entry | None
    begun: float


@dataclass
class _Uncovered:
    """This process's recent uses of a tree that no page covers."""

    tree: str
    urls: deque[str] = field(default_factory=lambda: deque(maxlen=_RECENT))
    seen: set[str] = field(default_factory=set)
    wanted: int = HOT
    misses: int = 0


_index: tuple[object, list[Range]] = (None, [])
_counted: dict[str, tuple[float, int]] = {}
_uncovered: dict[tuple[str, str, str], _Uncovered] = {}


def ranges(place: Area) -> list[Range]:
    global _index
    version = (place.path, place.noted("pages/version"))
    if version != _index[0]:
        _index = version, [Range(*each) for each in json.loads(place.get("pages/index") or b"[]")]
    return _index[1]


def covering(place: Area, url: Url | str) -> Range | None:
    known, text = ranges(place), str(url)
    at = bisect.bisect_right(known, text, key=lambda each: each.start) - 1
    return known[at] if at >= 0 and text < known[at].stop else None


class _Page(NamedTuple):
    begun: float
    idle: int
    stop: str
    data: bytes

    def find(self, name: str) -> Entry | None:
        at = self.data.find(b"\n%s\r" % name.encode())
        if at < 0:
            return None
        size, mtime_ns, generation = self.data[self.data.index(b"\r", at) : self.data.index(b"\n", at + 1)].split()
        return Entry(name, int(size), int(mtime_ns), int(generation))


def _read(place: Area, where: Range) -> _Page:
    try:
        about = os.lstat(f"{place.path}/pages/{where.name}")
    except OSError:
        return _Page(0.0, 0, "", b"")
    return _parsed(place, where.name, about.st_ino, about.st_mtime_ns)


@functools.lru_cache(maxsize=32)
def _parsed(place: Area, name: str, *_version: int) -> _Page:
    data = place.get(f"pages/{name}")
    begun, idle, stop = data[: data.index(b"\n")].decode().split("\r") if data else ("0", "0", "")
    return _Page(float(begun), int(idle), stop, data)


def entries(place: Area, where: Range) -> list[Entry]:
    lines = (line.split("\r") for line in _read(place, where).data.decode().split("\n")[1:-1])
    return [Entry(name, *map(int, numbers.split())) for name, numbers in lines]  # type: ignore[arg-type]


def length(place: Area, where: Range) -> int:
    return _read(place, where).data.count(b"\n")


def uses(place: Area, where: Range) -> int:
    """Since it was last listed."""
    try:
        return os.path.getsize(place.file("pages", f"{where.name}.uses"))
    except OSError:
        return 0


def _count_use(place: Area, where: Range, count: int = 1) -> None:
    with contextlib.suppress(OSError):
        fd = os.open(f"{place.path}/pages/{where.name}.uses", os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        try:
            os.write(fd, b"." * count)
        finally:
            os.close(fd)


def _lock_of(place: Area, where: Range) -> str:
    return place.file("pages", f"{where.name}.lock")


def look_up(place: Area, url: Url, since: float) -> Listed | None:
    """What a listing that was begun after `since` says of a name."""
    where = covering(place, url)
    if where is None:
        return None
    page = _read(place, where)
    if page.begun <= since and (uses(place, where) >= HOT or locks.is_taken(_lock_of(place, where))):
        with locks.held(_lock_of(place, where), _LIST_SECONDS) as had:
            if had and _read(place, where).begun <= since and uses(place, where) >= HOT:
                _list(place, where)
        page = _read(place, where)
    begun, count = _counted.get(where.name, (0.0, 0))
    if begun != page.begun or count < HOT or page.begun <= since:  # More would tell nobody anything.
        _counted[where.name] = page.begun, count * (begun == page.begun) + 1
        _count_use(place, where)
    return Listed(page.find(url.name), page.begun) if page.begun > since else None


def check(place: Area, url: Url, generation: int, changed: float) -> None:
    """Drop the page if the bucket has contradicted it, other than by this machine's own change at `changed`."""
    if where := covering(place, url):
        page = _read(place, where)
        listed = page.find(url.name)
        if page.begun > changed and str(url) < page.stop and (listed.generation if listed else 0) != generation:
            place.remove(f"pages/{where.name}", f"pages/{where.name}.uses")


def _list(place: Area, where: Range, idle: int = 0) -> str | None:
    """Returns where the page ends. A listing is only ever a short cut, so one that fails is passed over."""
    from mlshim._storage import objects

    tree, begun = parse(where.tree), time.monotonic()
    place.remove(f"pages/{where.name}.uses")
    try:
        with retry.within(_LIST_SECONDS):
            found, stop = objects.page(tree, *(text.removeprefix(tree.root) for text in (where.start, where.stop)))
        lines = [f"{begun}\r{idle}\r{tree.root}{stop}"]
        lines += (f"{e.name}\r{e.size} {e.mtime_ns} {e.generation}" for e in map(objects.as_entry, found))
        place.put(f"pages/{where.name}", "\n".join([*lines, ""]).encode())
    except OSError:
        return None
    return tree.root + stop


def note_use(place: Area, url: Url, workers: int) -> None:
    """Called for a use that a page could have served. `workers` is how many processes are using the tree alike."""
    text = str(url)
    if covering(place, text):
        return
    top = url.name.partition("/")[0] if "/" in url.name else ""
    recent = _uncovered.setdefault((place.path, url.root, top), _Uncovered(str(url.parent())))
    recent.tree = recent.tree if text.startswith(recent.tree) else _common_folder(recent.tree, text)
    if text in recent.seen:
        return
    if len(recent.urls) == _RECENT:
        recent.seen.discard(recent.urls[0])
    recent.urls.append(text)
    recent.seen.add(text)
    recent.wanted -= 1
    if recent.wanted <= 0:
        with locks.held(place.file("pages", "index.lock"), _LIST_SECONDS) as had:
            names = sorted(each for each in recent.urls if not covering(place, each))
            if had and len(names) >= HOT:
                hits = _discover(place, recent, names) * max(1, workers)
                recent.misses = 0 if hits >= (HOT if workers else HOT // 2) else recent.misses + 1
            recent.wanted = max(1, HOT - len(names)) if len(names) < HOT else HOT << recent.misses


def _common_folder(first: str, second: str) -> str:
    shared = os.path.commonprefix([first, second])  # noqa: RUF071 (cut back to a folder below)
    return shared[: shared.rfind("/") + 1]


def _discover(place: Area, recent: _Uncovered, names: list[str]) -> int:
    """List one page where these names are, and return how many of them it holds."""
    # The closest run of names is the likeliest to share a page.
    runs = range(len(names) - HOT + 1)
    first = names[max(runs, key=lambda at: len(os.path.commonprefix(names[at : at + HOT : HOT - 1])))]  # noqa: RUF071
    known = ranges(place)
    at = bisect.bisect_right(known, first, key=lambda each: each.start)
    after_last = max(recent.tree, known[at - 1].stop if at else "")
    stop = min(recent.tree + _END, known[at].start if at < len(known) else _END)
    # Pages that follow each other leave no gaps, but the uses may be far from the last one.
    where = Range(first if recent.misses % 2 else after_last, stop, recent.tree, area.token())
    end = _list(place, where)
    if end is None or end <= where.start:
        return 0
    hits = sum(where.start < name < end for name in names)
    _count_use(place, where, hits)
    with contextlib.suppress(OSError):
        place.put("pages/index", json.dumps(sorted([*known, where._replace(stop=end)])).encode())
        place.note("pages/version", area.token())
    return hits


@contextlib.contextmanager
def relisting(place: Area) -> Iterator[None]:
    """Wraps the start of an epoch. Its workers wait for these listings, which are quicker than their first requests.

    The threads start only after the block, since a fork could catch one with a lock of the C library's.
    """
    from mlshim._storage import gcs  # noqa: F401 (or each new worker would import the client again)

    taken: list[tuple[Range, int, int]] = []
    for where in ranges(place):
        page = _read(place, where)
        idle = 0 if uses(place, where) >= HOT else page.idle + 1
        if page.data and idle <= _IDLE_EPOCHS and len(taken) < _AT_EPOCH_START:
            with contextlib.suppress(OSError):
                if (lock := locks.take(_lock_of(place, where), seconds=0)) is not None:
                    taken.append((where, idle, lock))

    def relist(job: tuple[Range, int, int]) -> None:
        try:
            _list(place, job[0], job[1])
        finally:
            locks.release(job[2])

    try:
        yield
    finally:
        if taken and not start_thread(lambda: run_all(relist, taken, BATCH), "listing", Role.SIDE):
            for _, _, lock in taken:
                locks.release(lock)


lifecycle.after_fork(_uncovered.clear)
