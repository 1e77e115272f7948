"""The functions of `os` and `os.path`, with their own signatures.

Where the originals answer False or [] to any error, these do so only when nothing is there.
"""

from __future__ import annotations

import contextlib
import errno
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from mlshim._core import lexical
from mlshim._core.lexical import like
from mlshim._core.urls import AnyPath, Url
from mlshim._files import descriptors, entries, moves
from mlshim._mirror import draft, freshness, view, write_area
from mlshim._mirror.locating import locate
from mlshim._storage import errors, folders, transfers
from mlshim._storage.store import Store
from mlshim._storage.trees import TreeLister


def stat(path: AnyPath, *, dir_fd: int | None = None, follow_symlinks: bool = True) -> os.stat_result:
    return entries.stat(path)


def exists(path: AnyPath) -> bool:
    return _ask(entries.exists, path)


def isfile(path: AnyPath) -> bool:
    return _ask(entries.is_file, path)


def isdir(s: AnyPath) -> bool:
    return _ask(entries.is_folder, s)


def _ask(question: Callable[[Store, Url], bool], path: AnyPath) -> bool:
    text = lexical.spelled_out(os.fsdecode(path))
    return "\0" not in text and text.rstrip("/") != "gs:" and question(*locate(path))


def islink(path: AnyPath) -> bool:
    return False


def isabs(s: AnyPath) -> bool:
    return True


def realpath(filename: AnyPath, *, strict: object = False) -> Any:
    if strict is True:
        stat(filename)
    return lexical.normpath(filename)


def access(path: AnyPath, mode: int, **_: object) -> bool:
    """Only a write can show that writing is allowed, so W_OK is taken on trust."""
    return isdir(path) if mode & os.X_OK else exists(path)


def listdir(path: AnyPath) -> list[Any]:
    return list(dict.fromkeys(entry.name for entry in scandir(path)))


def scandir(path: AnyPath) -> entries.Listing:
    return entries.Listing(path)


def walk(
    top: AnyPath, topdown: bool = True, onerror: Callable[[OSError], object] | None = None, followlinks: bool = False
) -> Iterator[tuple[Any, list[Any], list[Any]]]:
    store, url = locate(top)

    def visit(top: Any, folder: Url, siblings_to_come: int) -> Iterator[tuple[Any, list[Any], list[Any]]]:
        try:
            found = entries.children(store, folder, lister.children(folder, siblings_to_come=siblings_to_come))
        except OSError as exc:
            if onerror is not None:
                onerror(exc)
            elif exc.errno not in (errno.ENOENT, errno.ENOTDIR):
                raise
            return
        inner = [like(top, entry.name[:-1]) for entry in found if entry.is_folder]
        files = {folder.child(entry.name): entry for entry in found if not entry.is_folder}
        level, asked = (top, inner, [like(top, entry.name) for entry in files.values()]), lister.asked_at
        if topdown:
            with freshness.walking(files, asked):
                yield level
        for position, name in enumerate(inner):
            yield from visit(os.path.join(top, name), folder.child(f"{os.fsdecode(name)}/"), len(inner) - position)
        if not topdown:
            with freshness.walking(files, asked):
                yield level

    with TreeLister(store) as lister:
        yield from visit(like(top, lexical.spelled_out(os.fsdecode(top))), url.as_folder(), 0)


def mkdir(path: AnyPath, mode: int = 0o777, *, dir_fd: int | None = None) -> None:
    makedirs(path)


def makedirs(name: AnyPath, mode: int = 0o777, exist_ok: bool = False) -> None:
    store, url = locate(name)
    if folders.is_folder(store, url):
        write_area.make_folder(url)
        if not exist_ok:
            raise errors.exists(url)
    elif view.drafts_of(url.as_file()) or folders.file_entry(store, url.as_file()):
        raise errors.exists(url)
    else:
        folders.require_no_file_above(store, url.as_file())
        transfers.make_marker(url.as_folder(), store)
        write_area.make_folder(url)


def rmdir(path: AnyPath, *, dir_fd: int | None = None) -> None:
    store, url = locate(path)
    if not url.name:
        raise errors.error(errno.EBUSY, "A bucket is not removed like a folder: use `gcloud storage rm`", url)
    if any(entry.name for entry in store.list(url.as_folder(), probe=True)) or view.drafts_within(url):
        raise errors.error(errno.ENOTEMPTY, "This folder is not empty: use shutil.rmtree", url)
    try:
        store.delete(url.as_folder())
    except FileNotFoundError:
        # A folder that had no marker went with its last file, so emptying one and then removing it must not fail.
        if not entries.was_emptied(url):
            raise folders.why_no_folder(store, url) from None
    entries.note_removal(url)


def remove(path: AnyPath, *, dir_fd: int | None = None) -> None:
    store, url = locate(path)
    view.remove_drafts(unstored := draft.named(url))
    try:
        if url.names_folder:
            raise FileNotFoundError
        store.delete(url)
    except FileNotFoundError:
        if not unstored:
            raise folders.why_no_file(store, url) from None
    entries.note_removal(url)


def rename(src: AnyPath, dst: AnyPath, *, src_dir_fd: int | None = None, dst_dir_fd: int | None = None) -> None:
    """Between a disk and a bucket too, since on a laptop both paths were on one disk."""
    if (src_dir_fd is not None and not lexical.is_gs(src)) or (dst_dir_fd is not None and not lexical.is_gs(dst)):
        raise errors.error(errno.EXDEV, "dir_fd cannot be mixed with a bucket: pass whole paths", os.fsdecode(src))
    moves.rename(moves.place(src), moves.place(dst))


def truncate(path: AnyPath, length: int) -> None:
    with descriptors.open_path(path, "r+b") as file:
        file.truncate(length)


def utime(
    path: AnyPath, times: tuple[float, float] | None = None, *, ns: tuple[int, int] | None = None, **_: object
) -> None:
    """A folder has no time but its objects', and an open file gets its time when it is stored."""
    if times is not None and ns is not None:
        raise ValueError("utime: you may specify either 'times' or 'ns' but not both")
    mtime_ns = ns[1] if ns else int(times[1] * 10**9) if times else time.time_ns()
    store, url = locate(path)
    if not url.names_folder and not view.drafts_of(url):
        with contextlib.suppress(FileNotFoundError):
            return store.set_time(url, mtime_ns)
    keep_as_it_is(path)


def touch(path: AnyPath, mode: int = 0o666, exist_ok: bool = True) -> None:
    if exist_ok and exists(path):
        utime(path)
    else:
        os.close(descriptors.os_open(path, os.O_CREAT | (0 if exist_ok else os.O_EXCL)))


def keep_as_it_is(path: AnyPath, *_: object, **__: object) -> None:
    """`chmod` and `chown`. Access to a bucket is set by IAM, and failing would stop every copy and extraction."""
    if not exists(path):
        raise folders.why_no_file(*locate(path))


def listxattr(path: AnyPath, *, follow_symlinks: bool = True) -> list[str]:
    keep_as_it_is(path)
    return []


def statvfs(path: AnyPath) -> os.statvfs_result:
    """A bucket has no limit, but each file passes through the temporary folder on its way there."""
    return os.statvfs(tempfile.gettempdir())


def readlink(path: AnyPath, *, dir_fd: int | None = None) -> NoReturn:
    keep_as_it_is(path)
    raise errors.error(errno.EINVAL, "This is not a link, since a bucket has none", os.fsdecode(path))


def link(src: AnyPath, dst: AnyPath, *_: object, **__: object) -> NoReturn:
    why = "A link cannot be in a bucket or lead into one: use shutil.copy, or write the target's name in a small file"
    raise errors.error(errno.ENOTSUP, why, os.fsdecode(dst if lexical.is_gs(dst) else src))


def special_file(path: AnyPath, *_: object, **__: object) -> NoReturn:
    why = "A bucket holds only plain files: make this one in tempfile.mkdtemp()"
    raise errors.error(errno.ENOTSUP, why, os.fsdecode(path))


def chdir(path: AnyPath) -> NoReturn:
    why = "A bucket cannot be the working directory: join paths onto it, or use `with mlshim.staged(path, 'a')`"
    raise errors.error(errno.ENOTSUP, why, os.fsdecode(path))


def fwalk(top: AnyPath, *_: object, **__: object) -> NoReturn:
    raise errors.error(errno.ENOTSUP, "A folder in a bucket has no descriptor: use os.walk", os.fsdecode(top))
