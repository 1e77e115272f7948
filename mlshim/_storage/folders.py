"""Folders in a store that has only names. Nothing here lets a refusal pass for an absence."""

from __future__ import annotations

import contextlib
import time

from mlshim._core import settings
from mlshim._core.urls import Url
from mlshim._storage import errors
from mlshim._storage.store import Entry, Snapshot, Store

_REMEMBER_SECONDS = 10.0
_usable_parents: dict[tuple[str | None, Url], float] = {}


def file_entry(store: Store, url: Url) -> Entry | None:
    if url.names_folder:
        return None
    try:
        return store.stat(url)
    except FileNotFoundError:
        return None


def is_folder(store: Store, url: Url) -> bool:
    """Raises FileNotFoundError if the bucket itself is missing."""
    return next(store.list(url.as_folder(), probe=True), None) is not None or not url.name


def look(store: Store, url: Url) -> Entry | None:
    """The file of this name, else the folder, else None."""
    entry = file_entry(store, url)
    if entry is not None:
        return entry
    try:
        return Entry(url.as_folder().name) if is_folder(store, url) else None
    except FileNotFoundError:
        return None


def resolve(store: Store, url: Url) -> Url:
    """As on a disk, `a//b` names `a/b`. But TensorFlow keeps both slashes, and what it wrote must not look missing."""
    if url.folded() != url:
        with contextlib.suppress(PermissionError):
            if look(store, url):
                return url
    return url.folded()


def snapshot_of(store: Store, url: Url) -> Snapshot:
    if not url.names_folder:
        try:
            return store.read(url)
        except FileNotFoundError:
            pass
    raise why_no_file(store, url)


def _file_above(store: Store, url: Url) -> Url | None:
    """The file that `url` treats as one of its folders, if there is one."""
    folder = url if url.names_folder else url.parent()
    while folder.name and not is_folder(store, folder):
        if file_entry(store, folder.as_file()):
            return folder.as_file()
        folder = folder.parent()
    return None


def why_no_file(store: Store, url: Url) -> OSError:
    """The error for an object that is not there. It costs requests, so it is for the unhappy path."""
    try:
        if is_folder(store, url):
            return errors.is_a_folder(url)
        if file := _file_above(store, url):
            return errors.not_a_folder(file, url)
    except FileNotFoundError:
        return errors.missing_bucket(url)
    except PermissionError:
        pass  # The 404 was real; only its explanation needs the right to list.
    return errors.missing(url)


def why_no_folder(store: Store, url: Url) -> OSError:
    file = _file_above(store, url.as_folder())
    return errors.not_a_folder(file, url) if file else errors.missing(url)


def require_writable_name(store: Store, url: Url, *, parent_exists: bool = False) -> None:
    """Raise now what a local disk would raise now, and not at `close()` after hours of work."""
    if url.names_folder:
        raise errors.is_a_folder(url)
    try:
        if is_folder(store, url) and not file_entry(store, url):
            raise errors.is_a_folder(url)
        if not parent_exists:
            require_no_file_above(store, url)
    except FileNotFoundError:
        raise errors.missing_bucket(url) from None
    except PermissionError as exc:
        if errors.is_sign_in_failure(exc):  # Otherwise the account may be one that can create but not list.
            raise


def require_no_file_above(store: Store, url: Url) -> None:
    key = (settings.storage_emulator(), url if url.names_folder else url.parent())
    if time.monotonic() < _usable_parents.get(key, 0.0):
        return
    if file := _file_above(store, url):
        raise errors.not_a_folder(file, url)
    if len(_usable_parents) > 1000:
        _usable_parents.clear()
    _usable_parents[key] = time.monotonic() + _REMEMBER_SECONDS
