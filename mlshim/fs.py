"""`os`, `glob` and `shutil` for local and `gs://` paths alike.

A refusal always raises `PermissionError`: it never reads as "nothing there".
"""

from __future__ import annotations

import errno
import glob as _local_glob
import hashlib
import os
import shutil
import stat as _stat
from collections.abc import Callable, Iterator
from typing import Any

from mlshim._core.urls import AnyPath, Url, is_remote, parse
from mlshim._mirror.locating import locate
from mlshim._storage import changes, errors, folders, renames, transfers
from mlshim._storage import glob as _glob
from mlshim._storage.backends import store_for
from mlshim._storage.store import Entry, Store
from mlshim._storage.transfers import Place

__all__ = [
    "copy",
    "copytree",
    "exists",
    "glob",
    "isdir",
    "isfile",
    "listdir",
    "makedirs",
    "remove",
    "rename",
    "rmtree",
    "stat",
    "walk",
]


def _like(path: AnyPath, text: str) -> Any:
    """Results are bytes where the argument was, as in `os`."""
    return text.encode() if isinstance(os.fspath(path), bytes) else text


def _place(path: AnyPath) -> Place:
    return locate(path)[1] if is_remote(path) else os.fsdecode(path)


def exists(path: AnyPath) -> bool:
    """Whether there is a file or a folder at `path`."""
    return folders.look(*locate(path)) is not None if is_remote(path) else os.path.exists(path)


def isfile(path: AnyPath) -> bool:
    return folders.file_entry(*locate(path)) is not None if is_remote(path) else os.path.isfile(path)


def isdir(path: AnyPath) -> bool:
    if not is_remote(path):
        return os.path.isdir(path)
    try:
        return folders.is_folder(*locate(path))
    except FileNotFoundError:
        return False


def stat(path: AnyPath) -> os.stat_result:
    """`os.stat`. In a bucket the type, the size and the times are real; a folder's times are zero."""
    if not is_remote(path):
        return os.stat(path)
    store, url = locate(path)
    entry = folders.look(store, url)
    if entry is None:
        raise folders.why_no_file(store, url)
    return _stat_result(url, entry)


def _stat_result(url: Url, entry: Entry) -> os.stat_result:
    mode = _stat.S_IFDIR | 0o755 if entry.is_folder else _stat.S_IFREG | 0o644
    # os.path.samefile compares inode numbers.
    inode = int.from_bytes(hashlib.blake2b(str(url.as_file()).encode(), digest_size=7).digest(), "big")
    times: dict[str, float] = {}
    for name in ("st_atime", "st_mtime", "st_ctime"):
        times |= {name: entry.mtime_ns / 1e9, f"{name}_ns": entry.mtime_ns}
    return os.stat_result((mode, inode, 0, 1, 0, 0, entry.size, *[entry.mtime_ns // 10**9] * 3), times)


def _children(store: Store, url: Url) -> list[Entry]:
    entries = list(store.list(url.as_folder()))
    if not entries and url.name:
        raise folders.why_no_folder(store, url)
    return sorted((entry for entry in entries if entry.name.strip("/")), key=lambda entry: entry.name.rstrip("/"))


def listdir(path: AnyPath = ".") -> list[Any]:
    """The names in a folder, sorted, with no slashes."""
    if not is_remote(path):
        return sorted(os.listdir(path))
    return list(dict.fromkeys(_like(path, entry.name.rstrip("/")) for entry in _children(*locate(path))))


def walk(
    top: AnyPath, topdown: bool = True, onerror: Callable[[OSError], object] | None = None, followlinks: bool = False
) -> Iterator[tuple[Any, list[Any], list[Any]]]:
    """`os.walk`, except that in a bucket any error but a missing folder raises unless `onerror` takes it."""
    if not is_remote(top):
        yield from os.walk(top, topdown, onerror, followlinks)  # type: ignore[type-var]
        return
    store, url = locate(top)
    try:
        entries = _children(store, url)
    except OSError as exc:
        if onerror is not None:
            onerror(exc)
        elif not isinstance(exc, FileNotFoundError | NotADirectoryError):
            raise
        return
    folders = [_like(top, entry.name[:-1]) for entry in entries if entry.is_folder]
    level = (_like(top, str(url)), folders, [_like(top, entry.name) for entry in entries if not entry.is_folder])
    if topdown:
        yield level
    for name in folders:
        yield from walk(_like(top, str(url.child(os.fsdecode(name)))), topdown, onerror)
    if not topdown:
        yield level


def glob(pattern: AnyPath, *, recursive: bool = True) -> list[Any]:
    """The paths that match a shell pattern, sorted. `**` crosses folders unless `recursive` is false."""
    if not is_remote(pattern):
        return sorted(_local_glob.glob(os.fspath(pattern), recursive=recursive))  # type: ignore[type-var]
    store, url = locate(pattern)
    spellings = {url, parse(pattern)}  # What TensorFlow wrote under a doubled slash matches too.
    found = {match for each in spellings for match in _glob.expand(store, each, recursive=recursive, hidden=False)}
    return [_like(pattern, str(match)) for match in sorted(found)]


def makedirs(path: AnyPath, mode: int = 0o777, exist_ok: bool = False) -> None:
    """`os.makedirs`. Writing a file in a bucket needs no folder; this is for one that must exist while empty."""
    if not is_remote(path):
        os.makedirs(path, mode, exist_ok)
        return
    store, url = locate(path)
    if folders.is_folder(store, url):
        if not exist_ok:
            raise errors.exists(url)
    elif folders.file_entry(store, url.as_file()):
        raise errors.exists(url)
    else:
        folders.require_no_file_above(store, url.as_file())
        transfers.make_marker(url.as_folder())


def remove(path: AnyPath) -> None:
    """Delete a file."""
    if not is_remote(path):
        os.remove(path)
        return
    store, url = locate(path)
    if not url.names_folder:
        try:
            return store.delete(url)
        except FileNotFoundError:
            pass
    raise folders.why_no_file(store, url)


def rmtree(path: AnyPath, ignore_errors: bool = False) -> None:
    """Delete a folder and all that it holds. A bucket itself is emptied and stays."""
    if not is_remote(path):
        shutil.rmtree(path, ignore_errors)
        return
    try:
        url = locate(path)[1]
        transfers.delete_entries(url, {entry.name: entry.generation for entry in _tree(url)})
    except OSError:
        if not ignore_errors:
            raise


def _tree(folder: Place, *, moving: bool = False) -> list[Entry]:
    entries = transfers.tree(folder, moving=moving)
    if not entries and isinstance(folder, Url) and folder.name:
        raise folders.why_no_folder(store_for(folder), folder)
    return entries


def _copy_file(source: Place, target: Place, *, keep_time: bool = False) -> int | None:
    if isinstance(target, Url):
        folders.require_writable_name(store_for(target), target)
    try:
        return transfers.copy_file(source, target, keep_time=keep_time)
    except FileNotFoundError:
        if isinstance(source, Url) and not isfile(str(source)):
            raise folders.why_no_file(store_for(source), source) from None
        raise


def copy(src: AnyPath, dst: AnyPath) -> Any:
    """Copy a file over `dst`, or into it if it is a folder, and return the new file's path."""
    if not is_remote(src) and not is_remote(dst):
        return shutil.copy(os.fsdecode(src), os.fsdecode(dst))
    source, target = _place(src), _place(dst)
    if isinstance(source, Url) and source.names_folder:
        raise folders.why_no_file(locate(src)[0], source)
    if _is_folder_target(target):
        target = transfers.child(target, source.basename if isinstance(source, Url) else os.path.basename(source))
    if source == target:
        raise shutil.SameFileError(f"{source} and {target} are the same file")
    _copy_file(source, target)
    return _like(dst, str(target))


def _is_folder_target(target: Place) -> bool:
    try:
        return (isinstance(target, Url) and target.names_folder) or isdir(str(target))
    except PermissionError:
        return False  # An account may be able to create without being able to list. If not, the write will say so.


def copytree(src: AnyPath, dst: AnyPath, *, dirs_exist_ok: bool = False) -> Any:
    """Copy a folder's contents, with their times, to the folder `dst`, many files at a time, and return `dst`."""
    if not is_remote(src) and not is_remote(dst):
        return shutil.copytree(os.fsdecode(src), os.fsdecode(dst), dirs_exist_ok=dirs_exist_ok)
    source, target = _place(src), _place(dst)
    entries = _tree(source)
    if isfile(dst) or (not dirs_exist_ok and isdir(dst)):
        raise errors.error(errno.EEXIST, "This already exists: pass dirs_exist_ok=True to merge folders", target)
    if isinstance(target, Url):
        folders.require_no_file_above(locate(dst)[0], target.as_file())
    transfers.copy_entries(source, target, entries)
    return dst


def rename(src: AnyPath, dst: AnyPath) -> None:
    """Move a file over `dst`, or a folder to a new or empty one, between disks and buckets too.

    Within a bucket a file moves atomically. Otherwise nothing is deleted until everything has been copied.
    """
    if not is_remote(src) and not is_remote(dst):
        os.replace(src, dst)
        return
    source, target = _place(src), _place(dst)
    if isinstance(source, str):
        transfers.require_no_link_out(source.rstrip(os.sep))
    elif isinstance(target, Url) and source.is_gs and target.is_gs and _moved_object(source, target):
        return
    if _stat.S_ISDIR(stat(src).st_mode):
        _rename_folder(source, target)
    elif source != target:
        generation = _copy_file(source, target, keep_time=True)
        if isinstance(source, Url):
            store_for(source).delete(source, generation=generation)
        else:
            os.remove(source)


def _moved_object(source: Url, target: Url) -> bool:
    """False where either is no file, which takes more requests to sort out."""
    if source.names_folder or source == target:
        return False
    store = store_for(source)
    try:
        if not changes.last_stored(target):
            folders.require_writable_name(store, target, parent_exists=source.parent() == target.parent())
        store.move(source, target)
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        return False
    return True


def _rename_folder(source: Place, target: Place) -> None:
    if isinstance(source, Url) and isinstance(target, Url):
        if source.as_folder() == target.as_folder():
            return
        if str(target).startswith(str(source.as_folder())):
            raise errors.error(errno.EINVAL, f"A folder cannot move into itself ({target})", source)
    if isfile(str(target)):
        raise errors.error(errno.ENOTDIR, "A folder cannot replace a file: remove the file first", target)
    if isdir(str(target)) and listdir(str(target)):
        raise errors.error(errno.ENOTEMPTY, "This folder is not empty: remove it first", target)
    renames.rename_folder(source, target, _tree(source, moving=True))
