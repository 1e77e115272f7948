"""The cache's files. Each holds one generation of an object, checked, so none is ever out of date.

A full cache takes no more. Under shuffling, evicting the least recently used would hit almost never.
"""

from __future__ import annotations

import _io
import contextlib
import os
import shutil
import stat
from collections.abc import Iterator
from dataclasses import astuple, dataclass
from typing import NamedTuple

from mlshim._core import settings
from mlshim._mirror import locks
from mlshim._mirror.area import Area
from mlshim._storage.store import MIB

_BLOCK = 4096
_LOW_WATER = 1024 * MIB
_READ, _UNREAD = 0o440, 0o400  # The mode tells a copy that was fetched ahead, and has not been wanted yet.


class Copy(NamedTuple):
    file: _io.FileIO
    path: str
    generation: int
    size: int


@dataclass
class Ledger:
    """Bytes, for the whole machine."""

    used: int = 0
    read: int = 0
    """Of the different objects that have been read."""
    ahead: int = 0


def ledger(place: Area) -> Ledger:
    return Ledger(*map(int, place.noted("copies/ledger").split()))


@contextlib.contextmanager
def _changing(place: Area) -> Iterator[Ledger]:
    with locks.held(place.file("copies", "ledger.lock")):
        yield (figures := ledger(place))
        place.note("copies/ledger", " ".join(str(max(0, number)) for number in astuple(figures)))


def _on_disk(size: int) -> int:
    return -(-size // _BLOCK) * _BLOCK


def fits(place: Area, size: int) -> bool:
    limit, used = settings.cache_size(), ledger(place).used
    try:
        return limit != 0 and used + _on_disk(size) <= (place.room(used) if limit is None else limit)
    except OSError:
        return False


def claim(place: Area, key: str, seconds: float) -> contextlib.AbstractContextManager[bool]:
    """Held while an object is fetched, so that the machine fetches it once."""
    return locks.held(place.file("copies", f"{key}.lock"), seconds)


def latest(place: Area, key: str) -> int:
    """The generation that there is a copy of, or 0."""
    return int(place.noted(f"copies/{key}") or 0)


def find(place: Area, key: str, generation: int) -> Copy | None:
    if not generation:
        return None
    path = f"{place.path}/copies/{key}.{generation}"
    try:
        file = _io.FileIO(os.open(path, os.O_RDONLY))
    except OSError:
        return None
    about = os.fstat(file.fileno())
    if stat.S_IMODE(about.st_mode) == _UNREAD:
        with contextlib.suppress(OSError), _changing(place) as figures:
            os.chmod(path, _READ)
            figures.read += about.st_size
            figures.ahead -= about.st_size
    return Copy(file, path, generation, about.st_size)


def add(place: Area, key: str, generation: int, file: str, *, ahead: bool = False, force: bool = False) -> bool:
    """Make a file that nothing will write to the object's copy, if there is room. It keeps its own name too."""
    try:
        size = os.path.getsize(file)
        with _changing(place) as figures:
            if latest(place, key) == generation:
                return True
            figures.used -= _remove(place, key)
            if not force and not fits(place, size):
                return False
            os.chmod(file, _UNREAD if ahead else _READ)
            os.link(file, place.file("copies", f"{key}.{generation}"))
            place.note(f"copies/{key}", str(generation))
            figures.used += _on_disk(size)
            figures.ahead += size * ahead
            figures.read += size * (not ahead)
    except OSError:
        return False
    return True


def add_bytes(place: Area, key: str, generation: int, data: bytes, *, ahead: bool = False) -> bool:
    if not fits(place, len(data)):
        return False
    path = place.temporary()
    try:
        with open(path, "wb") as out:
            out.write(data)
        return add(place, key, generation, path, ahead=ahead)
    except OSError:
        return False
    finally:
        with contextlib.suppress(OSError):
            os.remove(path)


def _remove(place: Area, key: str) -> int:
    """Returns the room that it took."""
    size = 0
    if generation := latest(place, key):
        with contextlib.suppress(OSError):
            size = os.path.getsize(place.file("copies", f"{key}.{generation}"))
        place.remove(f"copies/{key}", f"copies/{key}.{generation}")
    return _on_disk(size)


def evict(place: Area, key: str, *, unless: int = 0) -> None:
    if latest(place, key) not in (0, unless):
        with _changing(place) as figures:
            figures.used -= _remove(place, key)


def give_way(place: Area, *, all_of_it: bool = False) -> bool:
    """Give up half of the cache if the disk is nearly full. Returns whether that freed anything."""
    used = ledger(place).used
    with contextlib.suppress(OSError):
        if used and (all_of_it or shutil.disk_usage(place.path).free < min(used // 4, _LOW_WATER)):
            freed = 0
            with os.scandir(place.file("copies")) as entries:
                for key in (entry.name for entry in entries if "." not in entry.name and entry.name != "ledger"):
                    if all_of_it or freed < used // 2:
                        freed += _remove(place, key)
            with _changing(place) as figures:
                figures.used -= freed
            return freed > 0
    return False
