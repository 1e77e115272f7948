"""The mirror's folder: one for each job and machine, which the last process to leave removes.

    members/   a lock for each process that uses the mirror, and that process's temporary files
    drafts/    files being written, each with its record
    queue/     what write-back still owes the bucket
    names/     which drafts have a name, and the locks on it
    copies/    the cache
    notes/     what is known of objects, and since when
    pages/     listings that stand in for requests

Only `drafts/` and `queue/` hold what cannot be fetched again.
"""

from __future__ import annotations

import _io
import contextlib
import errno
import functools
import hashlib
import os
import shutil
import stat
import tempfile
import threading
import time
from collections.abc import Callable

from mlshim._core import environment, lifecycle, scratch, threads
from mlshim._core.urls import Url
from mlshim._mirror import locks

PRECIOUS = ("drafts", "queue")
_DISPOSABLE = ("names", "copies", "notes", "pages")
_UNDER_PARENT = "mirror"
# Processes that differ in one of these belong to different jobs, or mean different things by one URL.
_SEPARATORS = (scratch.SHARED, "CLOUD_ML_JOB_ID", "STORAGE_EMULATOR_HOST", "https_proxy")
_AS_STORED = [name.encode() if os.supports_bytes_environ else name.upper() for name in _SEPARATORS]

on_first_join: list[Callable[[Area], object]] = []
on_leaving: list[Callable[[Area], object]] = []

_areas: dict[tuple[object, ...], Area] = {}
_lock = threading.RLock()
_started_ns = time.time_ns()


@functools.lru_cache(maxsize=64)
def key(url: object) -> str:
    """What stands for a URL in a file's name, so that no object's name can lead out of the folder."""
    return hashlib.sha256(str(url).encode(errors="surrogateescape")).hexdigest()[:32]


def file_name(url: Url) -> str:
    """The base name, by which native code may choose a format, as far as a disk takes it."""
    return url.basename.encode()[-200:].decode(errors="ignore") if url.basename.strip(".") else "data"


def token() -> str:
    return os.urandom(6).hex()


class Area:
    def __init__(self, path: str, *, supervised: bool) -> None:
        self.path, self.supervised = path, supervised
        self.member = token()
        self._held: list[int] = []
        self._has_left = False

    def file(self, *parts: str) -> str:
        return os.sep.join((self.path, *parts))

    def join(self) -> None:
        """Raises OSError where the disk will not have the folder. Reading goes on without it."""
        if self._has_joined():
            return
        with _lock:
            if self._has_joined():
                return
            if self._has_left and threads.is_side_work(threading.current_thread()):  # Nobody would remove it again.
                raise OSError(errno.ESHUTDOWN, "This process has left the mirror", self.path)
            self._let_go()
            while True:
                with contextlib.suppress(FileNotFoundError):  # The last to leave was removing it.
                    is_first = self._enter()
                    break
                if not os.path.isdir(os.path.dirname(self.path)):
                    os.makedirs(os.path.dirname(self.path))
            lifecycle.on_ending(lifecycle.Phase.CLEANUP, _at_ending)
        for step in on_first_join if is_first else ():
            step(self)

    def _has_joined(self) -> bool:
        return bool(self._held) and os.path.isdir(self.file("members", self.member))

    def _enter(self) -> bool:
        with contextlib.suppress(FileExistsError):
            os.mkdir(self.path, 0o700)
        about = os.lstat(self.path)
        if hasattr(os, "geteuid") and (about.st_uid, about.st_mode & ~stat.S_ISGID) != (os.geteuid(), 0o40700):
            self.path = tempfile.mkdtemp(prefix="mlshim-mirror-")  # Another user has taken the name.
        with locks.held(self.file("door")):
            is_first = not self._has_others()
            if is_first and not self.supervised:
                self._clear()  # Times in it may be from before a reboot.
            for part in (*PRECIOUS, *_DISPOSABLE, "members"):
                os.makedirs(self.file(part), exist_ok=True)
            os.makedirs(self.file("members", self.member), exist_ok=True)
            self._held.append(locks.take(self.file("members", f"{self.member}.lock")) or 0)
        return is_first

    def is_alive(self, member: str) -> bool:
        return bool(self._held) if member == self.member else locks.is_taken(self.file("members", f"{member}.lock"))

    def _has_others(self) -> bool:
        members = (name.removesuffix(".lock") for name in self.names("members") if name.endswith(".lock"))
        return any(self.is_alive(member) for member in members)

    def is_from_this_job(self, made_ns: int) -> bool:
        """What an earlier program left in the folder is never sent: the bucket may have moved on since."""
        return self.supervised or made_ns >= _started_ns

    def names(self, part: str) -> list[str]:
        try:
            return sorted(os.listdir(self.file(part)))
        except OSError:
            return []

    def temporary(self) -> str:
        """A path that nothing has yet. What is put there goes with this process."""
        if not self._held:  # A forked child is a member of its own.
            with contextlib.suppress(OSError):
                self.join()
        return self.file("members", self.member, token())

    def note(self, name: str, text: str) -> None:
        """A few words that every process can read with one system call."""
        with contextlib.suppress(OSError, NotImplementedError):
            os.symlink(text, draft := self.temporary())
            os.replace(draft, self.file(name))

    def noted(self, name: str) -> str:
        try:
            return os.readlink(f"{self.path}{os.sep}{name}")
        except OSError:
            return ""

    def put(self, name: str, data: bytes) -> None:
        """Readers see the old content or the new."""
        with open(draft := self.temporary(), "wb") as out:
            out.write(data)
        os.replace(draft, self.file(name))

    def get(self, name: str) -> bytes:
        try:
            with _io.FileIO(f"{self.path}{os.sep}{name}") as file:
                return file.readall()
        except OSError:
            return b""

    def remove(self, *names: str) -> None:
        for name in names:
            with contextlib.suppress(OSError):
                os.remove(self.file(name))

    def room(self, used: int) -> int:
        """How much of the disk may be taken by something that has `used` bytes of it."""
        free = shutil.disk_usage(self.path).free
        in_memory = _free_memory(self.path)
        return (free + used) // 2 if in_memory is None else min((free + used) // 2, (in_memory + used) // 10)

    def leave(self) -> None:
        if not self._held:
            return
        try:
            for step in on_leaving:
                step(self)
        finally:
            with _lock, locks.held(self.file("door")):
                self._let_go()
                self._has_left = True
                self._discard(f"members/{self.member}")
                self.remove(f"members/{self.member}.lock")
                if not self._has_others():
                    self._clear()
                    for part in PRECIOUS:
                        with contextlib.suppress(OSError):
                            os.rmdir(self.file(part))
            with contextlib.suppress(OSError):
                os.rmdir(self.path)

    def _clear(self) -> None:
        owed = any(self.names(part) for part in PRECIOUS)
        for part in (*_DISPOSABLE, "members"):
            if part != "names" or not owed:
                self._discard(part)

    def _discard(self, part: str) -> None:
        """Renamed first, since a thread that is still fetching would put new files in it. Call this inside the door."""
        with contextlib.suppress(OSError):
            os.rename(self.file(part), self.file("gone"))
        for name in (part, "gone"):  # A full disk may refuse the rename.
            shutil.rmtree(self.file(name), ignore_errors=True)

    def _let_go(self) -> None:
        while self._held:
            locks.release(self._held.pop())


def _free_memory(path: str) -> int | None:
    """None unless the folder is in memory."""
    device = os.stat(path).st_dev
    if device not in _is_in_memory:
        number = f"{os.major(device)}:{os.minor(device)}" if hasattr(os, "major") else ""
        _is_in_memory[device] = False
        with contextlib.suppress(OSError), open("/proc/self/mountinfo", errors="replace") as mounts:
            _is_in_memory[device] = any(line.split()[2] == number and " - tmpfs " in line for line in mounts)
    if not _is_in_memory[device]:
        return None
    from mlshim._core.memory import Memory

    with open("/proc/meminfo") as lines:
        free = next((int(line.split()[1]) * 1024 for line in lines if line.startswith("MemAvailable:")), 0)
    container = Memory()
    return min(free, max(0, container.limit - container.used())) if container.limit else free


_is_in_memory: dict[int, bool] = {}


def current() -> Area:
    """This process's place in the mirror."""
    separators = (*map(environment.undecoded().get, _AS_STORED), tempfile.tempdir)
    found = _areas.get(separators)
    if found is None:
        with _lock:
            found = _areas.get(separators) or _find(tuple(map(os.environ.get, _SEPARATORS)))
            _areas[(*separators[:-1], tempfile.tempdir)] = found
    if not found._held:
        with contextlib.suppress(OSError):
            found.join()
    return found


def _find(separators: tuple[str | None, ...]) -> Area:
    parents = separators[0]
    if parents and os.path.isdir(parents) and locks.BETWEEN_PROCESSES:
        path, supervised = os.path.join(parents, _UNDER_PARENT), True
    else:
        name = key((os.geteuid(), separators))[:12] if locks.BETWEEN_PROCESSES else token()
        try:
            top = tempfile.gettempdir()
        except OSError:
            top = os.devnull
        path, supervised = os.path.join(top, f"mlshim-mirror-{name}"), False
    return next((each for each in _areas.values() if each.path == path), None) or Area(path, supervised=supervised)


def of_parent(scratch_folder: str) -> Area:
    return _find((scratch_folder,))


def leave_all() -> None:
    """A pool's workers are terminated, and cannot clear up. So their parent does, though it never used the mirror."""
    if not _areas and lifecycle.has_started_workers():
        place = _find(tuple(map(os.environ.get, _SEPARATORS)))
        if not place.supervised and os.path.isdir(place.path):
            current()
    for each in list(_areas.values()):
        each.leave()


def is_last_word(how: lifecycle.Ending) -> bool:
    """Whether no exit handler will run after this ending."""
    return how.kind not in ("exit", "error") or lifecycle.in_multiprocessing_child()


def _at_ending(how: lifecycle.Ending) -> None:
    if is_last_word(how):
        leave_all()


def _start_afresh() -> None:
    global _lock
    _lock = threading.RLock()
    for each in _areas.values():
        each.member, each._held, each._has_left = token(), [], False


lifecycle.after_fork(_start_afresh)
lifecycle.after_exit_handlers(leave_all)
