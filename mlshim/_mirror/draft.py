"""An object being written: its bytes wait in a local spool file, and reach the bucket whole or not at all."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import tempfile
import threading
from typing import Literal

from mlshim._core import lifecycle, scratch
from mlshim._core.urls import Url
from mlshim._storage import errors
from mlshim._storage.backends import store_for
from mlshim._storage.reader import download
from mlshim._storage.store import ABSENT, Snapshot, Source, new_token

NOTE_SUFFIX = ".draft.json"
NOTE_VERSION = 1


def _safe_place(url: Url) -> str:
    """Outside the scratch folder, which is cleared away."""
    return os.path.join(tempfile.mkdtemp(prefix="mlshim-unsaved-"), url.basename[-60:].strip(".") or "data")


def keep(path: str, url: Url) -> str:
    """Move a file or folder that could not be stored to a safe place, and return where."""
    os.rename(path, kept := _safe_place(url))
    return kept


def keep_copy(source: Source, url: Url) -> str:
    with open(kept := _safe_place(url), "wb") as out:
        out.writelines(source)
    return kept


class Draft:
    def __init__(self, url: Url, kind: Literal["replace", "append"], *, over: int | None = None) -> None:
        self.url, self.kind, self.over = url, kind, over
        self.pid = os.getpid()
        # Our own descriptor: its offset is nobody else's, and it outlives the caller's handle.
        self.fd, self.path = tempfile.mkstemp(".spool", dir=scratch.folder())
        self.appended = 0
        """For an append, the offset in the spool up to which the bucket has it."""
        self.broken: OSError | None = None
        """Why the spool lacks bytes that the caller wrote."""
        self._stored: tuple[int, bytes] | None = None  # The size and digest that the bucket is known to have.
        self._sending: tuple[str, int] | None = None  # An append in doubt: it must go again with the same token.
        self._noted = False
        self._lock = threading.RLock()

    def size(self) -> int:
        return os.fstat(self.fd).st_size

    def mark_stored(self) -> None:
        """Say that the bucket holds what the spool holds now, so that an unchanged file is not sent."""
        self.appended = self.size()
        self._stored = (self.appended, Source(self.fd).digest() if self.kind == "replace" else b"")

    @property
    def was_stored(self) -> bool:
        return self._stored is not None

    def paused(self) -> contextlib.AbstractContextManager[object]:
        """No other thread stores the draft inside this block."""
        return self._lock

    def move(self, url: Url) -> None:
        """The object was renamed while it was open."""
        with self._lock:
            self.url, self.over = url, None
            self._write_note()

    def become_replacement(self, over: int | None) -> None:
        """For an appender that truncates. The spool must hold the whole content."""
        with self._lock:
            self.kind, self.over, self._stored = "replace", over, None
            self._write_note()

    def store(self, up_to: int | None = None, *, last: bool = False) -> None:
        """Bring the bucket up to date with the spool, or with its first `up_to` bytes."""
        with self._lock:
            if self.fd < 0:
                return
            if self.broken is not None:
                why = f"Not stored, since a write to its spool in {os.path.dirname(self.path)} failed"
                advice = "free some space there, or point TMPDIR at a larger disk"
                raise errors.error(
                    self.broken.errno or errno.EIO, f"{why} ({self.broken.strerror}): {advice}", self.url
                )
            size = self.size() if up_to is None else min(up_to, self.size())
            if self.kind == "append":
                self._append(size)
            else:
                self._replace(Source(self.fd, 0, size), last)

    def _replace(self, source: Source, last: bool) -> None:
        if self._stored is not None and self._stored[0] == len(source) and self._stored[1] == source.digest():
            return
        content = None if last else (len(source), source.digest())
        try:
            generation = store_for(self.url).write(self.url, source, over=self.over)
        except OSError as exc:
            if exc.errno == errno.ESTALE and self.over == ABSENT:
                raise errors.exists(self.url) from None
            raise
        self._stored = content
        if self.over is not None:
            self.over = generation
            self._write_note()

    def _append(self, size: int) -> None:
        while self._sending or self.appended < size or self._stored is None:
            token, stop = self._sending = self._sending or (new_token(), max(size, self.appended))
            self._write_note()
            store_for(self.url).append(self.url, Source(self.fd, self.appended, stop), token)
            self.appended, self._sending, self._stored = stop, None, (stop, b"")
            self._write_note()

    def leave_note(self) -> None:
        """Describe the spool beside it, so that a supervising parent can publish it if this process dies."""
        self._noted = True
        self._write_note()

    def _write_note(self) -> None:
        if not self._noted:
            return
        note = {
            "version": NOTE_VERSION,
            "pid": self.pid,
            "url": str(self.url),
            "kind": self.kind,
            "over": self.over,
            "appended": self.appended,
            "sending": self._sending,
        }
        try:
            draft_path = f"{self.path}.{threading.get_ident()}"
            with open(draft_path, "w", encoding="utf-8") as out:
                json.dump(note, out)
            os.replace(draft_path, self.path + NOTE_SUFFIX)
        except OSError:
            self._remove(draft_path, self.path + NOTE_SUFFIX)  # A stale note would append some lines twice.

    def keep_unsaved(self) -> str:
        """Put the bytes that the bucket lacks in a file of their own, and return its path."""
        with self._lock:
            if self.kind == "replace" or not self.appended:
                with contextlib.suppress(OSError):
                    return keep(self.path, self.url)
            return keep_copy(Source(self.fd, self.appended if self.kind == "append" else 0), self.url)

    def unlink(self) -> None:
        """Take the spool off the disk. It stays usable through open descriptors."""
        self._noted = False
        self._remove(self.path + NOTE_SUFFIX, self.path)
        if lifecycle.ending():
            scratch.tidy()

    def release(self) -> None:
        with self._lock:
            if self.fd >= 0:
                os.close(self.fd)
                self.fd = -1
                self.unlink()

    @staticmethod
    def _remove(*paths: str) -> None:
        for path in paths:
            with contextlib.suppress(OSError):
                os.remove(path)


def filled(draft: Draft, snapshot: Snapshot) -> Draft:
    try:
        with open(draft.fd, "wb", buffering=0, closefd=False) as spool:
            download(snapshot, spool)
        draft.mark_stored()
    except BaseException:
        draft.release()
        raise
    return draft
