"""`open`, `os.open` and `os.close` for unchanged code: descriptors and openers on objects.

A descriptor for writing is a real one, on a draft. Closing it, or the file object made from it, stores it.
"""

from __future__ import annotations

import _io
import contextlib
import errno
import os
import tempfile
from collections.abc import Callable
from typing import IO, Any

from mlshim._core.lexical import DESCRIPTORS
from mlshim._core.urls import AnyPath, Url
from mlshim._files import locking, opening
from mlshim._files.writer import FileHold
from mlshim._mirror import view, writeback
from mlshim._mirror.locating import locate
from mlshim._storage import errors, folders
from mlshim._storage.store import ABSENT, Source, Store

_CREATION = os.O_CREAT | os.O_EXCL | os.O_TRUNC
_MODE_FLAGS = {"r": 0, "w": os.O_CREAT | os.O_TRUNC, "x": os.O_CREAT | os.O_EXCL, "a": os.O_CREAT | os.O_APPEND}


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
    if opener is None:
        return opening.open_object(file, mode, buffering, text_options)
    return open_descriptor(opener(os.fspath(file), _flags_for(mode)), mode, buffering, encoding, errors, newline)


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
    store, url = locate(path)
    writes = flags & (os.O_WRONLY | os.O_RDWR)
    if flags & os.O_CREAT and (flags & os.O_EXCL or not writes):
        _create(store, url, exclusive=bool(flags & os.O_EXCL))
    if not writes:
        return _descriptor_for_reading(store, url)
    if not flags & os.O_CREAT and not view.drafts_of(url) and folders.file_entry(store, url) is None:
        raise folders.why_no_file(store, url)
    if flags & os.O_TRUNC:
        kind = "w"
    else:
        kind = "c" if not flags & os.O_APPEND else "a+" if flags & os.O_RDWR else "a"
    hold = FileHold(view.open_draft(store, url, kind), flush_owes=False)
    try:
        if hold.draft.is_guess:
            view.confirm_length(hold.draft)
        fd = os.open(hold.draft.path, flags & ~_CREATION)
    except BaseException:
        hold.discard()
        raise
    hold.lent = True
    DESCRIPTORS[fd] = locking.by_descriptor[fd] = hold
    return fd


def _create(store: Store, url: Url, *, exclusive: bool) -> None:
    """At once, and not on close: lock files and `mkstemp` count on it."""
    if exclusive:
        writeback.sync()
    if not view.drafts_of(url) and not folders.look(store, url):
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
        with opening.open_raw(store, url, str(url)) as file:
            return os.dup(file.fileno())
    except IsADirectoryError:
        # Folders are opened to be fsynced. An empty file allows that, and makes `dir_fd=` fail with ENOTDIR.
        with tempfile.TemporaryFile() as empty:
            return os.dup(empty.fileno())


def _take(fd: int) -> FileHold | None:
    """None too if native code has closed the descriptor, and the number now means another file."""
    hold = DESCRIPTORS.pop(fd, None)
    with contextlib.suppress(OSError):
        if hold is not None and (not os.fstat(fd).st_nlink or os.path.samestat(os.fstat(fd), os.stat(hold.draft.path))):
            return hold
    return None


def os_close(original: Callable[[int], None], fd: int) -> None:
    """`os.close`."""
    hold = _take(fd)
    original(fd)
    if hold is not None:
        try:
            hold.closed()
        finally:
            locking.unlock(hold)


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
    # A reader cannot tell us of its close, so then the draft is stored at exit.
    hold = _take(file) if closefd and not opening.only_reads(mode) else None
    if hold is None:
        return _io.open(file, mode, buffering, encoding, errors, newline, closefd)
    hold.flush_owes = opening.flush_owes(mode)
    return opening.stack_writer(hold, file, mode, buffering, text_options)
