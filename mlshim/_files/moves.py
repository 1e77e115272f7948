"""Copying, renaming and removing files and folders, between disks and buckets in any direction."""

from __future__ import annotations

import errno
import os
import stat
from dataclasses import replace

from mlshim._core.urls import AnyPath, Url, is_remote
from mlshim._files import entries
from mlshim._mirror import cache, draft, view, writeback
from mlshim._mirror.locating import locate
from mlshim._storage import changes, errors, folders, renames, transfers
from mlshim._storage.store import PARTS, Entry
from mlshim._storage.transfers import Place


def place(path: AnyPath) -> Place:
    return locate(path)[1] if is_remote(path) else os.fsdecode(path)


def is_file(where: Place) -> bool:
    return os.path.isfile(where) if isinstance(where, str) else entries.is_file(writeback.store_for(where), where)


def is_folder(where: Place) -> bool:
    return os.path.isdir(where) if isinstance(where, str) else entries.is_folder(writeback.store_for(where), where)


def tree(folder: Place, *, moving: bool = False) -> list[Entry]:
    if isinstance(folder, str):
        return transfers.tree(folder, moving=moving)
    store = writeback.store_for(folder)
    found = list(store.list(folder.as_folder(), recursive=True))
    if not found and folder.name:
        raise folders.why_no_folder(store, folder)
    return found


def copy_file(source: Place, target: Place, *, keep_time: bool = False) -> int | None:
    """Returns the generation that was read from a remote source."""
    if isinstance(source, Url):
        if source.names_folder:
            raise folders.why_no_file(writeback.store_for(source), source)
        source = view.local_path(source) or source
    if isinstance(source, Url) and isinstance(target, str) and (os.path.isfile(target) or not os.path.exists(target)):
        store = writeback.store_for(source)
        known = folders.file_entry(store, source) if keep_time else None
        with transfers.replacing(target, known.mtime_ns if known else None) as partial:
            return cache.copy_out(store, source, partial, known=known)
    if isinstance(target, Url):
        folders.require_writable_name(writeback.store_for(target), target)
    writeback.sync()
    try:
        generation = transfers.copy_file(source, target, keep_time=keep_time)
    except FileNotFoundError:
        if isinstance(source, Url) and not is_file(source):
            raise folders.why_no_file(writeback.store_for(source), source) from None
        raise
    if isinstance(target, Url):
        draft.supersede(target)
    return generation


def copy_entries(source: Place, target: Place, found: list[Entry], *, merge: bool, keep_times: bool = True) -> None:
    """Copy these entries of `tree(source)`."""
    if is_file(target) or (not merge and is_folder(target)):
        raise errors.error(errno.EEXIST, "This already exists", target, "pass dirs_exist_ok=True to merge folders")
    if isinstance(target, Url):
        folders.require_no_file_above(writeback.store_for(target), target.as_file())
    writeback.sync()
    transfers.copy_entries(source, target, found, keep_times=keep_times)
    if isinstance(target, Url):
        for written in view.drafts_within(target):
            if any(target.child(entry.name) == written.url for entry in found):
                draft.supersede(written.url)


def remove_tree(url: Url) -> None:
    unstored = [each for each in view.drafts_within(url) if each.url != url.as_file()]
    view.remove_drafts(unstored)
    try:
        found = tree(url)
    except FileNotFoundError:
        if not unstored and not entries.was_emptied(url):
            raise
    else:
        store = writeback.store_for(url)
        if url.is_gs and not url.name:  # A bucket's listing hides our temporary objects.
            found += [replace(each, name=PARTS + each.name) for each in store.list(url.child(PARTS), recursive=True)]
        if isinstance(store, writeback.QueuedStore):
            store.delete_folder(url, found)
        else:
            transfers.delete_entries(url, {entry.name: entry.generation for entry in found})
    entries.note_removal(url)


def rename(source: Place, target: Place) -> None:
    """Within a bucket a file moves atomically. Otherwise nothing is deleted until everything has been copied."""
    with view.moving(source, target):
        if isinstance(source, str):
            transfers.require_no_link_out(source.rstrip(os.sep))
        if not _moved_object(source, target):
            if stat.S_ISDIR((os.stat(source) if isinstance(source, str) else entries.stat(str(source))).st_mode):
                _rename_folder(source, target)
            elif source != target:
                _copy_and_delete(source, target)
    if isinstance(source, Url):
        entries.note_removal(source)


def _moved_object(source: Place, target: Place) -> bool:
    """False where either is no object, which takes more requests to sort out."""
    if not (isinstance(source, Url) and isinstance(target, Url) and source.is_gs and target.is_gs):
        return False
    if source.names_folder or source == target:
        return False
    store = writeback.store_for(source)
    try:
        if not changes.last_stored(target):
            folders.require_writable_name(store, target)
        store.move(source, target)
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        return False
    return True


def _copy_and_delete(source: Place, target: Place) -> None:
    writeback.sync()
    generation = copy_file(source, target, keep_time=True)
    if isinstance(source, Url):
        writeback.store_for(source).delete(source, generation=generation or None)
    else:
        os.remove(source)


def _rename_folder(source: Place, target: Place) -> None:
    if isinstance(source, Url) and isinstance(target, Url):
        if source.as_folder() == target.as_folder():
            return
        if str(target).startswith(str(source.as_folder())):
            raise errors.error(errno.EINVAL, f"A folder cannot move into itself ({target})", source)
    if is_file(target):
        raise errors.error(errno.ENOTDIR, "A folder cannot replace a file", target, "remove the file first")
    if is_folder(target) and not _is_empty(target):
        raise errors.error(errno.ENOTEMPTY, "This folder is not empty", target, "remove it first")
    found = tree(source, moving=True)
    store = writeback.store_for(source) if isinstance(source, Url) else None
    if (
        isinstance(store, writeback.QueuedStore)
        and isinstance(source, Url)
        and isinstance(target, Url)
        and target.is_gs
    ):
        store.move_folder(source, target, found)
    else:
        writeback.sync()
        renames.rename_folder(source, target, tree(source, moving=True) if store and writeback.is_on() else found)


def _is_empty(folder: Place) -> bool:
    return not (os.listdir(folder) if isinstance(folder, str) else next(entries.Listing(str(folder)), None))
