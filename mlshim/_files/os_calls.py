"""The functions of `os`, `os.path` and `glob`, with their own signatures.

Where the originals answer False or [] to any error, these do so only when nothing is there.
"""

from __future__ import annotations

import contextlib
import errno
import glob
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from mlshim import fs
from mlshim._core import lexical
from mlshim._core.lexical import like
from mlshim._core.urls import AnyPath
from mlshim._files import descriptors, entries
from mlshim._mirror import view
from mlshim._mirror.locating import locate
from mlshim._storage import errors, folders
from mlshim._storage import glob as _glob

_MAGIC = re.compile(r"[*?[]")


def stat(path: AnyPath, *, dir_fd: int | None = None, follow_symlinks: bool = True) -> os.stat_result:
    return entries.stat(view.place(path))


def exists(path: AnyPath) -> bool:
    return _ask(lambda path: bool(view.writers_within(path)) or fs.exists(path), path)


def isfile(path: AnyPath) -> bool:
    return _ask(lambda path: bool(view.writers(path)) or fs.isfile(path), path)


def isdir(s: AnyPath) -> bool:
    return _ask(lambda path: bool(view.writers_within(path) and not view.writers(path)) or fs.isdir(path), s)


def _ask(question: Callable[[str], bool], path: AnyPath) -> bool:
    text = os.fsdecode(path)
    return "\0" not in text and text.rstrip("/") != "gs:" and question(view.place(path))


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
    return [entry.name for entry in scandir(path)]


def scandir(path: AnyPath) -> entries.Listing:
    return entries.Listing(path)


def walk(
    top: AnyPath, topdown: bool = True, onerror: Callable[[OSError], object] | None = None, followlinks: bool = False
) -> Iterator[tuple[Any, list[Any], list[Any]]]:
    top = os.fspath(top)
    try:
        entries = list(scandir(top))
    except OSError as exc:
        if onerror is not None:
            onerror(exc)
        elif exc.errno not in (errno.ENOENT, errno.ENOTDIR):
            raise
        return
    folders, files = [[entry.name for entry in entries if entry.is_dir() is wanted] for wanted in (True, False)]
    if topdown:
        yield top, folders, files
    for folder in folders:
        yield from walk(os.path.join(top, folder), topdown, onerror)
    if not topdown:
        yield top, folders, files


def iglob(
    pathname: AnyPath,
    *,
    root_dir: AnyPath | None = None,
    dir_fd: int | None = None,
    recursive: bool = False,
    include_hidden: bool = False,
) -> Iterator[Any]:
    pattern = os.fsdecode(pathname)
    if pattern.startswith("/"):  # An absolute pattern ignores `root_dir`.
        options: dict[str, Any] = {"include_hidden": True} if include_hidden else {}
        return glob.iglob(os.fspath(pathname), recursive=recursive, **options)
    found = matches("" if root_dir is None else root_dir, pattern, recursive=recursive, hidden=include_hidden)
    return iter([like(pathname, name) for name in found if name])


def matches(root: AnyPath, pattern: str, *, recursive: bool, hidden: bool) -> list[str]:
    """The matches of a pattern, spelled as it is. It starts from `root`, whose own name is taken literally."""
    magic = _MAGIC.search(pattern)
    if magic is None:
        return [pattern] if exists(os.path.join(os.fsdecode(root), pattern)) else []
    fixed = pattern[: pattern.rfind("/", 0, magic.start()) + 1]
    start = os.path.join(os.fsdecode(root), fixed)
    rest = re.sub(r"/(\.?/)+", "/", pattern[len(fixed) :])
    if start.rstrip("/") == "gs:":
        raise errors.error(errno.EINVAL, "A pattern cannot range over buckets: name one", pattern)
    if ".." in rest.split("/"):
        raise errors.error(
            errno.EINVAL, "`..` cannot follow a wildcard in a bucket: take the matches' parents", pattern
        )
    store, folder = locate(view.place(start))
    escaped = folder._replace(name=glob.escape(folder.name))
    found = _glob.expand(store, escaped.child(rest), recursive=recursive, hidden=hidden)
    return [fixed + url.name[len(folder.name) :] for url in found]


def mkdir(path: AnyPath, mode: int = 0o777, *, dir_fd: int | None = None) -> None:
    makedirs(path)


def makedirs(name: AnyPath, mode: int = 0o777, exist_ok: bool = False) -> None:
    fs.makedirs(view.place(name), exist_ok=exist_ok)


def rmdir(path: AnyPath, *, dir_fd: int | None = None) -> None:
    store, url = locate(view.place(path))
    if not url.name:
        raise errors.error(errno.EBUSY, "A bucket is not removed like a folder: use `gcloud storage rm`", url)
    if any(entry.name for entry in store.list(url.as_folder(), probe=True)) or view.writers_within(str(url)):
        raise errors.error(errno.ENOTEMPTY, "This folder is not empty: use shutil.rmtree", url)
    try:
        store.delete(url.as_folder())
    except FileNotFoundError:
        # A folder that had no marker went with its last file, so emptying one and then removing it must not fail.
        if not entries.was_emptied(url):
            raise folders.why_no_folder(store, url) from None
    entries.note_removal(url)


def remove(path: AnyPath, *, dir_fd: int | None = None) -> None:
    path = view.place(path)
    unstored = view.writers(path)
    for pending in unstored:
        pending.forget()
    try:
        fs.remove(path)
    except FileNotFoundError:
        if not unstored:
            raise
    entries.note_removal(locate(path)[1])


def rename(src: AnyPath, dst: AnyPath, *, src_dir_fd: int | None = None, dst_dir_fd: int | None = None) -> None:
    """Between a disk and a bucket too, since on a laptop both paths were on one disk."""
    if (src_dir_fd is not None and not lexical.is_gs(src)) or (dst_dir_fd is not None and not lexical.is_gs(dst)):
        raise errors.error(errno.EXDEV, "dir_fd cannot be mixed with a bucket: pass whole paths", os.fsdecode(src))
    source, target = view.place(src), view.place(dst)
    with view.moving(source, target):
        fs.rename(source, target)
    if lexical.is_gs(source):
        entries.note_removal(locate(source)[1])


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
    store, url = locate(view.place(path))
    if not url.names_folder and not view.writers(str(url)):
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
        raise folders.why_no_file(*locate(view.place(path)))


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
