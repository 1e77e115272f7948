"""What follows from this process's own changes to a bucket."""

from __future__ import annotations

from mlshim._core import activity
from mlshim._core.urls import Url
from mlshim._storage import tensorflow_cache
from mlshim._storage.store import PARTS, Entry

_REMEMBERED = 1000

_last_stored: dict[Url, Entry] = {}


def last_stored(url: Url) -> Entry | None:
    """What this process last put there. It may be out of date, so it is a guess for a precondition, and no answer."""
    return _last_stored.get(url)


def stored(url: Url, entry: Entry) -> None:
    if not url.name.startswith(PARTS):
        if len(_last_stored) >= _REMEMBERED:
            _last_stored.clear()
        _last_stored[url] = entry
        activity.stored(url)
        tensorflow_cache.clear()


def removed(url: Url) -> None:
    if not url.name.startswith(PARTS):
        _last_stored.pop(url, None)
        tensorflow_cache.clear()
