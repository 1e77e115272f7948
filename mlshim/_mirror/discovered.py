"""Storing the files that mlshim only discovers, since native code or a subprocess took a URL for a local path.

Their writer could not read the bucket. So such a file replaces only what was stored in the same way in this attempt,
and only if no bad ending may have cut it short. Otherwise it is stored beside the object.
"""

from __future__ import annotations

import contextlib
import errno
import os
import threading
from collections.abc import Mapping

from mlshim._core import identity, notices
from mlshim._core.urls import Url, parse
from mlshim._mirror import locks, sharing, unsaved, write_area, writeback
from mlshim._storage import changes, transfers
from mlshim._storage.store import ABSENT, Source

_thread = threading.local()


class _WrittenAgain(Exception):
    """It is no longer the file that was seen to be finished."""


class _AsSeen(Source):
    """Stops an upload, before that has replaced anything, if the file's writer comes back to it."""

    def __init__(self, fd: int, file: str, stamp: str) -> None:
        super().__init__(fd)
        self._file, self._stamp = file, stamp
        self._require_same()

    def _require_same(self) -> None:
        if write_area.stamp(self._file) != self._stamp:
            raise _WrittenAgain

    def _read(self, at: int, count: int) -> bytes:
        piece = super()._read(at, count)
        self._require_same()
        return piece


def store(file: str, url: Url, ours: int = ABSENT, stamp: str | None = None) -> tuple[Url, int]:
    """Returns where it is now, and the generation of `url` that a later version may replace, as `ours` is."""
    bucket = writeback.store_for(url)
    with open(file, "rb") as content:
        source = _AsSeen(content.fileno(), file, stamp) if stamp else Source(content.fileno())
        mtime_ns = os.fstat(content.fileno()).st_mtime_ns
        for over in dict.fromkeys((ours, ABSENT)):
            try:
                return url, bucket.write(url, source, over=over, mtime_ns=mtime_ns)
            except OSError as exc:
                if exc.errno != errno.ESTALE:
                    raise
        with contextlib.suppress(PermissionError):
            if ((entry := bucket.stat(url)).size, entry.crc) == (len(source), source.crc()):
                return url, ABSENT
        beside = url._replace(name=f"{url.name}.found-{identity.current().name}")
        bucket.write(beside, source, mtime_ns=mtime_ns)
    notices.warn_once(
        f"{url} was left as it was, since the native code or subprocess that wrote to it could not have read it, "
        f"or did not end well. Its file is stored beside it as {beside}: rename it if it is the one that you want. "
        "To replace an object, give such code a path from mlshim.staged"
    )
    return beside, ABSENT


def collect(stamps: Mapping[str, str], *, ended_well: bool = True, even_if_open: bool = False) -> None:
    """Store these files of the write area, unless they are still being written, or have been since these stamps."""
    sizes = {}
    for file in stamps:
        with contextlib.suppress(OSError):
            # Asking the kernel would end this process's own locks on the file, so first look for descriptors.
            if even_if_open or not (sharing.writers(file, among="self") or _is_open(file)):
                sizes[file] = os.path.getsize(file)
    transfers.by_size(lambda file: _collect(file, stamps[file], ended_well), sizes)


def _is_open(file: str) -> bool:
    return sharing.is_open_for_writing(file, search=True)


def _collect(file: str, seen: str, ended_well: bool) -> None:
    folder = write_area.path() or ""
    note = write_area.note_of(file, folder)
    with locks.held(f"{note}.lock"):
        stamp, noted = write_area.stamp(file), write_area.noted(file, folder)
        if stamp is None or [stamp] == noted[:1]:
            return
        address = "gs:/" + os.path.normpath(file)[len(folder) :]
        ours, _thread.storing = int(noted[1]) if noted else ABSENT, True
        try:
            url = parse(address)
            ours = (store(file, url, ours, seen) if ended_well else store(file, url))[1] or ours
        except (_WrittenAgain, EOFError):
            return  # A later look will find it.
        except OSError as exc:
            if not os.path.exists(file):
                return  # Its writer has renamed it.
            url = Url("gs://", address[len("gs://") :])
            with open(file, "rb") as content:
                kept = unsaved.keep_copy(Source(content.fileno()), url)
            unsaved.fail_at_exit(url, OSError(exc.errno, f"{exc.strerror}. What was written is kept in {kept}"))
        finally:
            _thread.storing = False
        os.symlink(f"{stamp} {ours}", f"{note}.new")
        os.replace(f"{note}.new", note)


def collect_under(url: Url) -> None:
    """Before Python looks at a name, or at a folder of that name."""
    if (top := write_area.local(url)) and os.path.lexists(top):
        collect(write_area.unstored(write_area.path() or "", top))


def _note_change(url: Url, exists: bool) -> None:
    """Native code must not go on reading what Python has replaced or removed."""
    file = write_area.local(url)
    if file and not getattr(_thread, "storing", False) and os.path.lexists(file):
        folder = write_area.path() or ""
        with contextlib.suppress(OSError):
            if url.names_folder and not exists:
                os.rmdir(file)
            elif [write_area.stamp(file)] == write_area.noted(file, folder)[:1]:
                os.remove(file)
                os.remove(write_area.note_of(file, folder))


changes.listeners.append(_note_change)
