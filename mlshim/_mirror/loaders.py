"""Data loaders whose workers read ahead of the program, and when their epochs begin.

This is loaded by trainers that may never touch a bucket, so it leaves storage alone until a worker has.
"""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Callable
from typing import Any

from mlshim._core import identity, lifecycle
from mlshim._mirror import area
from mlshim._mirror.area import Area


def _torch_workers(data: Any) -> int:
    info = data.get_worker_info()
    # An iterable data set may be a loop that waits for files.
    if info is None or isinstance(info.dataset, data.IterableDataset):
        return 0
    return info.num_workers if hasattr(data.DataLoader.__iter__, "__wrapped__") else 0


# For each loader: its module, and how many workers it has if this process is one whose epochs are marked.
# Marking is a row of `install()` that sends the loader's `__iter__` to `begin_epoch`.
_LOADERS: dict[str, Callable[[Any], int]] = {"torch.utils.data": _torch_workers}


_found = (0, 0)  # A process, and its answer. A worker stays one.


def workers() -> int:
    global _found
    if _found[0] == os.getpid():
        return _found[1]
    for name, count in _LOADERS.items():
        if (module := sys.modules.get(name)) and lifecycle.in_multiprocessing_child() and (found := count(module)):
            _found = os.getpid(), found * (identity.number("LOCAL_WORLD_SIZE") or 1)
            return _found[1]
    return 0


def in_worker() -> bool:
    return workers() > 0


def epoch(place: Area) -> float:
    """When any loader of this machine last began one, which is no earlier than when this worker's did."""
    return float(place.noted("notes/epoch") or 0)


def samples(place: Area) -> int:
    """How many this machine takes in that epoch."""
    return int(place.noted("notes/samples") or 0)


def begin_epoch(original: Callable[[Any], Any], loader: Any, preload: Callable[[], object]) -> Any:
    """Joining the mirror keeps the cache from going with the workers. `preload` imports what each of them would."""
    place = area.current()
    place.note("notes/epoch", str(time.monotonic()))
    with contextlib.suppress(Exception):  # A sampler need not know its length.
        place.note("notes/samples", str(len(loader.sampler) * (identity.number("LOCAL_WORLD_SIZE") or 1)))
    if not place.names("pages"):
        return original(loader)
    from mlshim._mirror import pages

    preload()
    with pages.relisting(place):
        return original(loader)
