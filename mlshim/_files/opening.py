"""`gfile_open`: the built-in `open`, for buckets too."""

from __future__ import annotations

import io
import os
import weakref
from collections.abc import Callable
from typing import IO, Any

from mlshim._core.urls import AnyPath, Url, is_remote
from mlshim._files import writer
from mlshim._mirror.draft import Draft, filled, keep_copy
from mlshim._mirror.locating import locate
from mlshim._mirror.pending import Pending
from mlshim._storage import errors, folders
from mlshim._storage.folders import snapshot_of
from mlshim._storage.reader import Reader
from mlshim._storage.store import ABSENT, Source, Store


def gfile_open(
    file: AnyPath | int,
    mode: str = "r",
    buffering: int = -1,
    encoding: str | None = None,
    errors: str | None = None,
    newline: str | None = None,
    closefd: bool = True,
    opener: Callable[[str, int], int] | None = None,
) -> IO[Any]:
    """Open a local file or a `gs://` object, as the built-in `open` does.

    What is written appears whole when the file is closed. An exception inside `with` leaves the old object as it was.
    """
    if isinstance(file, int) or not is_remote(file):
        return open(file, mode, buffering, encoding, errors, newline, closefd, opener)
    text_options = judge_arguments(mode, buffering, encoding, errors, newline, closefd)
    if opener is not None:
        raise ValueError("an object in a bucket has no descriptor to open: leave `opener` out, or use mlshim.staged")
    store, url = locate(file)
    if only_reads(mode):
        reader: Any = Reader(snapshot_of(store, url), os.fspath(file))
        if buffering:
            reader = io.BufferedReader(reader, buffering if buffering > 1 else io.DEFAULT_BUFFER_SIZE)
        if "b" not in mode:
            reader = io.TextIOWrapper(reader, **text_options)
            reader.mode = mode
        return reader
    pending = Pending(start_draft(store, url, mode), publishes=flush_publishes(mode))
    return stack_writer(pending, writer.Spool, os.fspath(file), mode, buffering, text_options)


def store_whole(path: AnyPath, source: Source) -> None:
    """What `open(path, "wb")`, one write and `close` would do, without the spool."""
    store, url = locate(path)
    folders.require_writable_name(store, url)
    try:
        store.write(url, source)
    except OSError as exc:
        raise errors.with_kept_copy(exc, keep_copy(source, url), url) from None


def judge_arguments(
    mode: str, buffering: int, encoding: str | None, errors: str | None, newline: str | None, closefd: bool
) -> dict[str, Any]:
    """Let the built-in judge them, so that every mistake raises just what it would raise. Returns the text layer's."""
    open(os.devnull, mode, buffering, encoding, errors, newline, closefd, _open_devnull).close()
    return {"encoding": encoding, "errors": errors, "newline": newline, "line_buffering": buffering == 1}


def only_reads(mode: str) -> bool:
    """Not a test for "r": Python 3.10 also reads with a plain "U"."""
    return set(mode).isdisjoint("wxa+")


def flush_publishes(mode: str) -> bool:
    return "x" not in mode and ("b" not in mode or "a" in mode)


def stack_writer(
    pending: Pending, raw: Callable[..., Any], name: Any, mode: str, buffering: int, text_options: dict[str, Any]
) -> IO[Any]:
    """The file object that writes a draft. `raw` makes its lowest layer, and is called as `Spool` is."""
    size = buffering if buffering > 1 else io.DEFAULT_BUFFER_SIZE
    try:
        layers = [raw(pending, mode.replace("t", ""), name)]
        if buffering:
            layers.append((writer.BufferedRandom if "+" in mode else writer.BufferedWriter)(layers[-1], size))
            layers[-1]._pending = pending
        if "b" not in mode:
            layers.append(writer.TextWriter(layers[-1], **text_options))
            layers[-1]._pending = pending
            layers[-1].mode = mode
    except BaseException:
        pending.forget()
        raise
    pending.layers, pending.handle = layers[:-1], weakref.ref(layers[-1])
    return layers[-1]


def _open_devnull(path: str, _flags: int) -> int:
    return os.open(path, os.O_RDWR)


def start_draft(store: Store, url: Url, mode: str) -> Draft:
    """A draft whose spool holds what a local file would hold just after `open`."""
    if "r" in mode:
        snapshot = snapshot_of(store, url)
        return filled(Draft(url, "replace", over=snapshot.entry.generation), snapshot)
    if "x" in mode:
        if folders.look(store, url):
            raise errors.exists(url)
        folders.require_writable_name(store, url)
        return Draft(url, "replace", over=ABSENT)
    existing = folders.file_entry(store, url) if "a" in mode else None
    if existing is None:
        folders.require_writable_name(store, url)
        return Draft(url, "append" if "a" in mode else "replace")
    if "+" in mode or existing.gzipped:
        snapshot = snapshot_of(store, url)
        return filled(Draft(url, "append"), snapshot)
    draft = Draft(url, "append")
    os.ftruncate(draft.fd, existing.size)  # A hole in place of the old content keeps `tell` and byte-order marks right.
    draft.mark_stored()
    return draft
