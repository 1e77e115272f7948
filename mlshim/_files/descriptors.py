"""`open`, `os.open` and `os.close` for unchanged code: descriptors, openers and `mmap` on objects.

A descriptor for writing is a real one, on a draft's spool. Closing it, or the file object made from it, stores it.
"""

from __future__ import annotations

import _io
import contextlib
import errno
import functools
import io
import os
import tempfile
from collections.abc import Callable
from typing import IO, Any

from mlshim._core import lexical, notices
from mlshim._core.lexical import DESCRIPTORS
from mlshim._core.urls import AnyPath, Url
from mlshim._files import opening, writer
from mlshim._mirror import pending as _pending
from mlshim._mirror import view
from mlshim._mirror.held import Outliving
from mlshim._mirror.locating import locate
from mlshim._storage import errors, folders
from mlshim._storage.store import ABSENT, Source, Store

_CREATION = os.O_CREAT | os.O_EXCL | os.O_TRUNC
_MODE_FLAGS = {"r": 0, "w": os.O_CREAT | os.O_TRUNC, "x": os.O_CREAT | os.O_EXCL, "a": os.O_CREAT | os.O_APPEND}


class _Mappable(Outliving):
    """A shared memory map goes on writing after its file is closed, so the draft stays until the map has gone."""

    _lingering = False

    def in_use(self) -> bool:
        return not self._lingering or _is_mapped(self.draft.path)

    def closed(self) -> None:
        if self.failed or not self.is_ours or not _is_mapped(self.draft.path):
            super().closed()
            return
        self.layers.clear()
        self.handle, self.dropped, self._lingering = None, False, True

    def publish_flushes(self) -> None:
        self._publishes = True


def _is_mapped(path: str) -> bool:
    name = os.fsencode(os.path.basename(path))
    try:
        with open("/proc/self/maps", "rb") as maps:
            return any(name in line and line.split()[1] == b"rw-s" for line in maps)
    except OSError:
        return False


def open_path(
    file: AnyPath,
    mode: str = "r",
    buffering: int = -1,
    encoding: str | None = None,
    errors: str | None = None,
    newline: str | None = None,
    closefd: bool = True,
    opener: Callable[[Any, int], int] | None = None,
) -> IO[Any]:
    """The built-in `open`."""
    text_options = opening.judge_arguments(mode, buffering, encoding, errors, newline, closefd)
    if opener is not None:
        fd = opener(os.fspath(file), _flags_for(mode))
        return open_descriptor(fd, mode, buffering, encoding, errors, newline)
    if "+" in mode:
        path = view.place(file)
        draft = opening.start_draft(*locate(path), mode)
        pending = _Mappable(draft, publishes=opening.flush_publishes(mode))
        return opening.stack_writer(pending, writer.Spool, lexical.like(file, path), mode, buffering, text_options)
    path = view.readable(file) if opening.only_reads(mode) else view.place(file)
    if lexical.is_gs(path):
        return opening.gfile_open(lexical.like(file, path), mode, buffering, encoding, errors, newline)
    return _io.open(file, mode, buffering, encoding, errors, newline, opener=lambda _, flags: os.open(path, flags))


def _flags_for(mode: str) -> int:
    if opening.only_reads(mode):
        return os.O_RDONLY
    access = os.O_RDWR if "+" in mode else os.O_WRONLY
    return access | next(flags for letter, flags in _MODE_FLAGS.items() if letter in mode)


def os_open(path: AnyPath, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> int:
    """`os.open`."""
    nameless = getattr(os, "O_TMPFILE", None)
    if nameless and flags & nameless == nameless:
        return os.open(tempfile.gettempdir(), flags, mode)  # Nobody can tell where a file without a name is.
    store, url = locate(view.place(path))
    writes = flags & (os.O_WRONLY | os.O_RDWR)
    if flags & os.O_CREAT and (flags & os.O_EXCL or not writes):
        _create(store, url, exclusive=bool(flags & os.O_EXCL))
    if not writes:
        return _descriptor_for_reading(store, url)
    missing = folders.file_entry(store, url) is None
    if missing and not flags & os.O_CREAT:
        raise folders.why_no_file(store, url)
    if flags & os.O_TRUNC:
        kind = "w"
    elif flags & os.O_APPEND:
        kind = "a+" if flags & os.O_RDWR else "a"
    else:
        kind = "w" if missing else "r+"
    pending = _Mappable(opening.start_draft(store, url, kind), publishes=False)
    try:
        fd = os.open(pending.draft.path, flags & ~_CREATION)
    except BaseException:
        pending.forget()
        raise
    DESCRIPTORS[fd] = pending
    return fd


def _create(store: Store, url: Url, *, exclusive: bool) -> None:
    """At once, and not on close: lock files and `mkstemp` count on it."""
    if not view.writers(str(url)) and not folders.look(store, url):
        folders.require_writable_name(store, url)
        try:
            store.write(url, Source(b""), over=ABSENT)
            return
        except OSError as exc:
            if exc.errno != errno.ESTALE:
                raise
    if exclusive:
        raise errors.exists(url)


def _descriptor_for_reading(store: Store, url: Url) -> int:
    try:
        with open_path(str(url), "rb", buffering=0) as file:
            return os.dup(file.fileno())
    except IsADirectoryError:
        # Folders are opened to be fsynced. An empty file allows that, and makes `dir_fd=` fail with ENOTDIR.
        with tempfile.TemporaryFile() as empty:
            return os.dup(empty.fileno())


def _take(fd: int) -> _Mappable | None:
    """The draft behind a descriptor, unless native code has closed it and the number now means another file."""
    pending = DESCRIPTORS.pop(fd, None)
    with contextlib.suppress(OSError):
        if pending is not None and os.path.sameopenfile(fd, pending.draft.fd):
            return pending
    return None


def os_close(original: Callable[[int], None], fd: int) -> None:
    """`os.close`."""
    pending = _take(fd)
    original(fd)
    if pending is not None:
        pending.closed()


def lock(original: Callable[..., object], fd: Any, *args: Any) -> object:
    """`fcntl.flock` and `lockf`. One process can still run, so this warns where it could refuse."""
    result = original(fd, *args)
    number = fd if isinstance(fd, int) else fd.fileno()
    for pending in list(_pending._open):
        with contextlib.suppress(OSError):
            if os.path.sameopenfile(number, pending.draft.fd):
                notices.warn_once(
                    f"a lock on {pending.draft.url} keeps no other process out, since a bucket has no locks. "
                    "For one that does, create a lock file with os.open(path, os.O_CREAT | os.O_EXCL)"
                )
    return result


def open_descriptor(
    file: int,
    mode: str = "r",
    buffering: int = -1,
    encoding: str | None = None,
    errors: str | None = None,
    newline: str | None = None,
    closefd: bool = True,
    opener: object = None,
) -> IO[Any]:
    """The built-in `open`, given a descriptor."""
    text_options = opening.judge_arguments(mode, buffering, encoding, errors, newline, True)
    pending = _take(file) if closefd else None
    if pending is None:
        return _io.open(file, mode, buffering, encoding, errors, newline, closefd)
    if opening.flush_publishes(mode):
        pending.publish_flushes()
    if opening.only_reads(mode):
        DESCRIPTORS[file] = pending  # A reader cannot tell us of its close, so the draft is stored at exit.
        return _io.open(file, mode, buffering, encoding, errors, newline)
    return opening.stack_writer(pending, functools.partial(_Adopted, file), file, mode, buffering, text_options)


class _Adopted(writer.Spool):
    """Keeps the descriptor's number and offset, which its first owner may go on using."""

    def __init__(self, fd: int, pending: _Mappable, mode: str, name: int) -> None:
        io.FileIO.__init__(self, fd, mode)
        self._pending = pending
