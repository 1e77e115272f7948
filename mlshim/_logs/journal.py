"""The files that hold entries between a log call and their delivery.

A journal is a folder that all processes of a task share. Each process appends to a segment of its own and holds a
lock on it, so a segment that can be locked is sealed: its writer has moved on, or died. Whichever process holds the
lock on the folder leads, and ships everybody's segments. A worker thus needs no exit hook.

A segment is a header and then one entry a line. The header says where the entries go, and holds a cursor for each
place they are copied to, so any process can carry on where another stopped.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import json
import os
import threading
import time
from collections.abc import Iterator
from enum import IntEnum

from mlshim._core import scratch
from mlshim._logs.target import Target

MOST_BYTES = 256 * 2**20
SEGMENT_BYTES = 4 * 2**20
# The scratch folder of the process that started the journal. Spawned workers find it here.
_HOME = "_MLSHIM_JOURNAL"
_PREFIX = "log-"
_SUFFIX = ".segment"
_CHECK_EVERY_BYTES = 128 * 2**10
_RETRY_SECONDS = 0.25
_DIGITS = 12


class Cursor(IntEnum):
    SENT = 0
    PRINTED = 1
    SAVED = 2


def home() -> str:
    # A supervising parent's folder comes first, since that is where it looks after a crash.
    if scratch.SHARED in os.environ or not os.path.isdir(os.environ.get(_HOME, "")):
        os.environ[_HOME] = scratch.folder()
    return os.environ[_HOME]


def _try_lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


class Segment:
    """One segment as a reader sees it, as of the moment it was opened."""

    def __init__(self, path: str, descriptor: int) -> None:
        self.path = path
        self._descriptor = descriptor
        # Asked before the size, so that a sealed segment's size is final.
        self.sealed = _try_lock(descriptor, fcntl.LOCK_SH)
        self.size = os.fstat(descriptor).st_size
        header = os.pread(descriptor, _DIGITS * len(Cursor), 0)
        self._cursors = [int(header[cursor * _DIGITS : (cursor + 1) * _DIGITS]) for cursor in Cursor]

    def position(self, cursor: Cursor) -> int:
        """What has been sent needs no printing or saving."""
        return max(self._cursors[cursor], self._cursors[Cursor.SENT])

    def read(self, cursor: Cursor, most: int) -> bytes:
        """Whole lines after the cursor, of which there may be none. `most` must hold the longest entry."""
        start = self.position(cursor)
        data = os.pread(self._descriptor, max(0, min(most, self.size - start)), start)
        return data[: data.rfind(b"\n") + 1]

    def advance(self, cursor: Cursor, count: int) -> None:
        self._cursors[cursor] = self.position(cursor) + count
        os.pwrite(self._descriptor, b"%0*d" % (_DIGITS, self._cursors[cursor]), cursor * _DIGITS)

    def entries_after(self, cursor: Cursor) -> int:
        starts = range(self.position(cursor), self.size, 2**20)
        return sum(os.pread(self._descriptor, min(2**20, self.size - start), start).count(b"\n") for start in starts)

    def target(self) -> Target:
        return Target(*json.loads(os.pread(self._descriptor, 2**17, 0).split(b"\n", 2)[1]))

    def remove(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self.path)


def segments(folder: str | None) -> Iterator[Segment]:
    """Oldest first. Each is open only until the next is asked for."""
    try:
        paths = [os.path.join(folder, name) for name in sorted(os.listdir(folder))] if folder else []
    except FileNotFoundError:
        return
    for path in paths:
        if not path.endswith(_SUFFIX):
            continue
        try:
            descriptor = os.open(path, os.O_RDWR)
        except FileNotFoundError:
            continue
        try:
            try:
                segment = Segment(path, descriptor)
            except ValueError:  # No header: not ours to read, and it must not block the others.
                continue
            yield segment
        finally:
            os.close(descriptor)


def left_in(scratch: str) -> Iterator[Journal]:
    """The journals in a scratch folder. Empty ones are removed on the way."""
    for name in sorted(os.listdir(scratch)) if os.path.isdir(scratch) else ():
        if name.startswith(_PREFIX):
            folder = os.path.join(scratch, name)
            with contextlib.suppress(OSError, ValueError, TypeError):
                if targets := [segment.target() for segment in segments(folder)]:
                    yield Journal(targets[0], name.removeprefix(_PREFIX), folder)
                else:
                    os.rmdir(folder)


class Journal:
    """One process's hold on a journal."""

    def __init__(self, target: Target, key: str, folder: str | None = None) -> None:
        self.target = target
        self.folder = folder
        self._key = key
        self._lock = threading.RLock()  # Re-entrant, since a signal handler may log.
        self._segment: int | None = None
        self._lead: int | None = None
        self._resigned = False
        self._written = 0
        self._check_at = 0
        self._refusal: tuple[float, int | None, str | None] | None = None

    def append(self, line: bytes) -> None:
        """Raises OSError where there is no room, on the disk or under the cap."""
        with self._lock:
            if self._segment is None or self._written >= self._check_at:
                self._make_room()
            try:
                self._write(line)
            except OSError:  # The limit may be on one file's size.
                self._make_room()
                self._write(line)

    def _write(self, data: bytes) -> None:
        assert self._segment is not None
        try:
            if os.write(self._segment, data) < len(data):
                os.ftruncate(self._segment, self._written)
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        except OSError:
            self.seal()  # Once shipped it is removed, which frees space.
            raise
        self._written += len(data)

    def _make_room(self) -> None:
        if self._refusal and time.monotonic() < self._refusal[0]:
            raise OSError(*self._refusal[1:])
        try:
            if self.size() + _CHECK_EVERY_BYTES > MOST_BYTES:
                raise OSError(errno.EDQUOT, f"it has reached its cap of {MOST_BYTES / 2**20:g} MiB")
            if self._segment is None or self._written >= SEGMENT_BYTES:
                self.seal()
                self._start_segment()
        except OSError as exc:
            self.seal()
            self._refusal = (time.monotonic() + _RETRY_SECONDS, exc.errno, exc.strerror)
            raise
        self._check_at = self._written + _CHECK_EVERY_BYTES

    def _ready_folder(self) -> str:
        if self.folder is None or not os.path.isdir(self.folder):
            self.folder = os.path.join(home(), _PREFIX + self._key)
            with contextlib.suppress(FileExistsError):
                os.mkdir(self.folder, 0o700)
        return self.folder

    def _start_segment(self) -> None:
        draft = os.path.join(self._ready_folder(), f"{time.time_ns():020d}-{os.getpid()}")
        described = b"\n%s\n" % json.dumps(self.target).encode()
        start = _DIGITS * len(Cursor) + len(described)
        self._segment, self._written = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), 0
        try:
            # Readers must never find it unlocked, or without its header.
            fcntl.flock(self._segment, fcntl.LOCK_EX)
            self._write(b"%0*d" % (_DIGITS, start) * len(Cursor) + described)
            os.rename(draft, draft + _SUFFIX)
        except OSError:
            os.unlink(draft)
            raise

    def seal(self) -> None:
        """End this process's segment. A later entry starts a new one."""
        with self._lock:
            descriptor, self._segment = self._segment, None
            _let_go(descriptor)

    def segments(self) -> Iterator[Segment]:
        return segments(self.folder)

    def size(self) -> int:
        total = 0
        with contextlib.suppress(FileNotFoundError):
            for name in os.listdir(self.folder) if self.folder else ():
                with contextlib.suppress(FileNotFoundError):
                    total += os.stat(f"{self.folder}/{name}").st_size
        return total

    def lead(self) -> bool:
        """Whether this process ships the journal. It takes that on if no other does."""
        with self._lock:
            try:
                if self._lead is not None and not os.path.isdir(self.folder or ""):  # Someone cleaned out /tmp.
                    self.seal()
                    _let_go(self._lead)
                    self._lead = None
                if self._lead is None and not self._resigned:
                    descriptor = os.open(self._ready_folder(), os.O_RDONLY)
                    if _try_lock(descriptor, fcntl.LOCK_EX):
                        self._lead = descriptor
                    else:
                        os.close(descriptor)
            except OSError:
                return False
            return self._lead is not None

    def resign(self) -> None:
        """Leave the journal to whoever still writes to it, or remove it where nobody does."""
        with self._lock:
            descriptor, self._lead, self._resigned = self._lead, None, True
            if descriptor is not None and self.folder:
                with contextlib.suppress(OSError):
                    os.rmdir(self.folder)
            _let_go(descriptor)

    def forget_parent(self) -> None:
        """In a forked child, whose copies of the descriptors would keep the parent's locks alive."""
        for descriptor in (self._segment, self._lead):
            if descriptor is not None:
                with contextlib.suppress(OSError):
                    os.close(descriptor)
        self._lock, self._segment, self._lead, self._resigned = threading.RLock(), None, None, False


def _let_go(descriptor: int | None) -> None:
    if descriptor is not None:
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # Closing is not enough while a new child holds a copy.
            os.close(descriptor)
