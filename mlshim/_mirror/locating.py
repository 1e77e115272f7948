"""From a path to the back end and the object that it means."""

from __future__ import annotations

from mlshim._core.urls import AnyPath, Url, parse
from mlshim._mirror.pending import settle
from mlshim._storage import folders, renames
from mlshim._storage.backends import store_for
from mlshim._storage.store import Store


def locate(path: AnyPath, *, batch: bool = False) -> tuple[Store, Url]:
    """Where every storage call on a remote path starts."""
    url = parse(path)
    settle()
    renames.finish_interrupted()
    store = store_for(url, batch=batch)
    return store, folders.resolve(store, url)
