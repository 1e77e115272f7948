"""Writing mlshim's own reports and saved logs: never through TensorFlow, and never for longer than asked."""

from __future__ import annotations

import os
from collections.abc import Callable

from mlshim._core.threads import Background, Role
from mlshim._core.urls import Url, is_remote, parse
from mlshim._storage import retry
from mlshim._storage.backends import client_store, store_for
from mlshim._storage.store import Source, Store, new_token


def put(path: str, data: bytes, seconds: float) -> None:
    if is_remote(path):
        _bounded(parse(path), lambda store, url: store.write(url, Source(data)), seconds)
    else:
        _write_local(path, "wb", data)


def append(path: str, data: bytes, seconds: float, token: str | None = None) -> None:
    """Pass the same `token` again with the same data after an error: the first try may have arrived."""
    if is_remote(path):
        _bounded(parse(path), lambda store, url: store.append(url, Source(data), token or new_token()), seconds)
    else:
        _write_local(path, "ab", data)


def _write_local(path: str, mode: str, data: bytes) -> None:
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    with open(path, mode) as file:
        file.write(data)


def _bounded(url: Url, work: Callable[[Store, Url], object], seconds: float) -> None:
    def run() -> None:
        with retry.within(seconds):
            work(client_store() if url.is_gs else store_for(url), url)

    task = Background(run, "save", Role.SIDE)
    if not task.wait(seconds):
        raise retry.overdue(url, seconds, "no answer")
    task.result()
