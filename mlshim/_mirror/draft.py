"""A file being written, and its record on disk, by which any process of the job can go on with it or finish it."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import shutil
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from mlshim._core import lifecycle, notices
from mlshim._core.urls import Url, parse
from mlshim._mirror import area, cache, locks, sharing, unsaved, writeback
from mlshim._mirror.area import Area
from mlshim._mirror.states import Action, Event, State, step
from mlshim._storage import errors
from mlshim._storage.store import ABSENT, Prefix, Source, Store, new_token

VERSION = 1
_SUFFIX = ".json"
# An emptied folder, kept for the next draft. On a disk mounted with `discard`, removing one takes milliseconds.
_SPARE = "spare"
_JOURNALS = ("-wal", "-journal")
_BUSY_SECONDS = 5.0

Kind = Literal["replace", "append", "database", "folder"]
Copier = Callable[[str], None]
"""Writes a consistent copy of a file that native code is still using to the path that it is given."""


@dataclass
class Record:
    url: str
    kind: Kind
    file: str
    text: bool = False
    state: State = State.OPEN
    opened_ns: int = field(default_factory=time.time_ns)
    holders: list[str] = field(default_factory=list)
    """The member of the mirror behind each handle."""
    shared: bool = False
    """Other processes read it in place of the object. Half of a new version is kept from them."""
    over: int | None = None
    """The generation that it may replace, if not just any."""
    generation: int | None = None
    """Of the object whose content was last known to be the first `stored` bytes here."""
    stored: int | None = None
    digest: str = ""
    """Of those bytes."""
    hollow: bool = False
    """An appender has a hole in place of the object's old content."""
    sending: tuple[str, int] | None = None
    """An append in doubt, which must go again with the same token and end."""
    damage: str | None = None
    """Why it lacks bytes that were written to it."""
    closed_as: list[int] | None = None
    """Its size and time when it was closed and stored, if it is kept only for a fork that may never write to it."""
    version: int = VERSION


class Draft:
    """One process's view of a record. `record` is up to date only inside `locked`."""

    def __init__(self, place: Area, name: str, record: Record) -> None:
        self.area, self.name, self.record = place, name, record
        self.folder = place.file("drafts", name)
        self.path = os.path.join(self.folder, record.file)
        self.by_name = False
        """As for `store_for`."""
        self.is_guess = False
        """It was filled with what this process last stored, without asking whether that still stands."""
        self._on_disk = True
        self._is_final = False  # Nothing can write to the file any more, so it may become the cache's copy.

    @classmethod
    def create(cls, url: Url, kind: Kind, *, text: bool = False, over: int | None = None) -> Draft:
        """It is held by this process. Call this inside `name_lock`."""
        place = area.current()
        place.join()
        record = Record(
            str(url), kind, area.file_name(url), text, holders=[place.member], over=over, shared=kind == "database"
        )
        draft = cls(place, area.token(), record)
        try:
            os.rename(place.file("members", place.member, _SPARE), draft.folder)
        except OSError:
            os.mkdir(draft.folder)
        if kind != "folder":
            os.close(os.open(draft.path, os.O_CREAT | os.O_WRONLY, 0o600))
            draft._list_name(True)
        draft.save()
        return draft

    @classmethod
    def load(cls, place: Area, name: str) -> Draft | None:
        record = _read(place, name)
        return cls(place, name, record) if record else None

    @property
    def url(self) -> Url:
        return parse(self.record.url)

    def size(self) -> int:
        return os.path.getsize(self.path)

    def is_held(self) -> bool:
        return any(map(self.area.is_alive, self.record.holders))

    @contextlib.contextmanager
    def locked(self) -> Iterator[Record]:
        while True:
            url = self.record.url
            with name_lock(url, self.area), locks.among_threads(self.folder):
                self._reload()
                if self.record.url == url:  # Otherwise it was renamed while we waited.
                    yield self.record
                    return

    def refresh(self) -> None:
        """For a look that must not wait. A thread that is inside `locked` may have changes that are not saved yet."""
        with locks.among_threads(self.folder, wait=False) as had:
            if had:
                self._reload()

    def _reload(self) -> None:
        if self._on_disk:
            if found := _read(self.area, self.name):
                vars(self.record).update(vars(found))
            elif not os.path.isdir(self.folder):  # Otherwise another holder had no room to save the record.
                self.record.state = State.ENDED

    def save(self) -> None:
        try:
            self.area.put(f"drafts/{self.name}{_SUFFIX}", json.dumps(vars(self.record)).encode())
            self._on_disk = True
        except OSError:
            self._on_disk = False
            self.area.remove(f"drafts/{self.name}{_SUFFIX}")  # A stale record would append some lines twice.

    def _list_name(self, listed: bool) -> None:
        index = f"names/{area.key(self.record.url)}"
        names = [name for name in self.area.get(index).decode().split() if name != self.name] + [self.name] * listed
        with contextlib.suppress(OSError):
            self.area.put(index, " ".join(names).encode()) if names else self.area.remove(index)

    def hold(self) -> None:
        self.record.holders.append(self.area.member)
        self.record.shared, self.record.closed_as = True, None
        self.save()

    def mark_closed(self) -> None:
        if (stamp := self._stamp())[0] == self.record.stored:  # Otherwise a fork has written during the upload.
            self.record.closed_as = stamp
            self.save()

    def is_left_over(self) -> bool:
        """Whether nothing has written to it since `mark_closed`, so that the bucket knows at least as much."""
        with contextlib.suppress(OSError):
            return self.record.closed_as is not None and self.record.closed_as == self._stamp()
        return False

    def _stamp(self) -> list[int]:
        about = os.stat(self.path)
        return [about.st_size, about.st_mtime_ns]

    def mark_stored(self, generation: int | None) -> None:
        """The bucket holds what the file holds now, so an unchanged file is not sent."""
        record = self.record
        record.generation, record.stored, record.shared = generation, self.size(), True
        if record.kind != "append":
            with open(self.path, "rb") as file:
                record.digest = Source(file.fileno()).digest().hex()
        if record.kind == "database":
            os.utime(self.path, ns=(0, 0))
        self.save()

    def share(self) -> None:
        if not self.record.shared:
            with self.locked() as record:
                if record.state is not State.ENDED:
                    record.shared = True
                    self.save()

    def spoil(self, error: OSError) -> None:
        with self.locked() as record:
            if record.state is not State.ENDED:
                record.damage = error.strerror or str(error)
                self.save()

    def make_whole(self) -> None:
        """Turn an appender's draft into one that may be changed anywhere."""
        with self.locked() as record:
            if record.kind == "append":
                self._append(self._store(), record.stored or 0)  # Settles one that is in doubt.
                writeback.sync()
                snapshot = self._store().read(self.url)
                if snapshot.entry.size != record.stored and not snapshot.entry.gzipped:
                    raise errors.changed(self.url)
                cache.fill(snapshot, self.path)
                record.kind, record.over, record.hollow, record.stored = (
                    "replace",
                    snapshot.entry.generation,
                    False,
                    None,
                )
                self.save()

    def rename(self, url: Url) -> None:
        """The object has been renamed while it is open. Call this inside `locked`."""
        self._list_name(False)
        self.record.url, self.record.over, self.record.generation = str(url), None, None
        self._list_name(True)
        self.save()

    def apply(self, event: Event, why: str = "", *, up_to: int | None = None, copier: Copier | None = None) -> None:
        """Take a step of the table. The draft stays, unless that ends it."""
        with self.locked():
            self._apply(event, why, up_to, copier, last=False)

    def store_for_now(self, copier: Copier | None = None) -> None:
        """While it is still in use. A failed upload raises, and leaves the draft to its users."""
        with self.locked():
            self._apply(Event.FLUSH, "", None, None, last=False)
            self._apply(Event.TICK, "", None, copier, last=False)

    def release(self, event: Event, why: str = "") -> None:
        """Let go of one handle. The last to do so decides the draft's fate. A failed upload raises, and is kept."""
        with self.locked() as record:
            if self.area.member in record.holders:
                record.holders.remove(self.area.member)
            if record.state is not State.ENDED and self.is_held():
                self.save()
                if record.kind == "append" and event is not Event.CUT:
                    self.store_for_now()
                return
            self._is_final = event is not Event.CUT and lifecycle.ending() is None
            try:
                self._apply(event, why, None, None, last=True)
            finally:
                self.save() if record.state is State.LEFT_OPEN else self.delete()

    def _apply(self, event: Event, why: str, up_to: int | None, copier: Copier | None, *, last: bool) -> None:
        record = self.record
        if record.kind == "database":
            self.has_new_commits()
            if record.state is State.OPEN and record.stored is not None and event is not Event.REMOVE:
                return  # It has only been read.
        action, state = step(record.state, event)
        if action is Action.STORE:
            try:
                self._send(up_to, copier, last)
            except BaseException as exc:
                if event is Event.TICK or record.damage:
                    raise
                record.state = State.ENDED
                raise self._kept(exc) from None
            finally:
                if record.state is State.ENDED:
                    self.delete()
            self._supersede_earlier()
        elif action is Action.SALVAGE and self._salvaged():
            notices.warn(f"{record.url} was stored as far as it had been written, since {why}")
        elif action is not Action.NOTHING:
            if record.state is State.SUPERSEDED:
                why = "a later write to that name has been stored, and this one was never closed"
            self._set_aside(why)
        if state is not record.state:
            record.state = state
            if not last:
                self.delete() if state is State.ENDED else self.save()

    def _kept(self, error: BaseException) -> BaseException:
        kept = unsaved.keep(self._unsent_file() or self.path, self.url)
        if isinstance(error, Exception):
            return errors.with_kept_copy(error, kept, self.url)
        notices.warn(f"storing {self.url} was interrupted. What you wrote is kept in {kept}")
        return error

    def _salvaged(self) -> bool:
        record = self.record
        if record.text and not record.damage and record.stored is None and self.size():
            with contextlib.suppress(OSError), open(self.path, "rb") as file:
                self._store().write(self.url, Source(file.fileno()), over=ABSENT)
                return True
        return False

    def _set_aside(self, why: str) -> None:
        unsent = self._unsent_file()
        if unsent is not None or self.record.stored is None:  # What was only read needs no word.
            unsaved.set_aside(unsent, self.url, why)

    def _unsent_file(self) -> str | None:
        """The path of what has been written and the bucket lacks."""
        record = self.record
        if record.kind == "folder":
            for top, _, names in os.walk(self.folder):
                for path in (os.path.join(top, name) for name in names):
                    if os.lstat(path).st_mtime_ns < record.opened_ns - 10**9:  # As it was fetched.
                        os.remove(path)
            files = [name for _, _, names in os.walk(self.folder) for name in names]
            return None if not files else self.path if files == [record.file] else self.folder
        if record.kind == "database":
            if record.state is State.OPEN:
                return None
            with contextlib.suppress(OSError):
                self._copy_database(copy := self.area.temporary())
                return copy
        with open(self.path, "rb") as file:
            source = Source(file.fileno(), (record.stored or 0) if record.kind == "append" else 0)
            if not len(source) or (len(source) == record.stored and source.digest().hex() == record.digest):
                return None
            if record.kind != "append":
                return self.path
            with open(tail := self.area.temporary(), "wb") as out:
                out.writelines(source)
            return tail

    def _supersede_earlier(self) -> None:
        if self.record.kind != "append":
            supersede(self.url, self.record.opened_ns)

    def delete(self) -> None:
        """Take it off the disk. It stays usable through open descriptors."""
        self.record.state, self._on_disk = State.ENDED, True
        self._list_name(False)
        self.area.remove(f"drafts/{self.name}{_SUFFIX}")
        with contextlib.suppress(OSError):
            if self.record.kind in ("replace", "append") and os.listdir(self.folder) == [self.record.file]:
                os.remove(self.path)
                os.rename(self.folder, self.area.file("members", self.area.member, _SPARE))
                return
        shutil.rmtree(self.folder, ignore_errors=True)

    def _store(self) -> Store:
        return writeback.store_for(self.url, by_name=self.by_name)

    def _send(self, up_to: int | None, copier: Copier | None, last: bool) -> None:
        record = self.record
        if record.damage:
            cause = f"Not stored, since a write to its local copy in {self.area.path} failed ({record.damage})"
            raise errors.error(errno.ENOSPC, cause, self.url, "free some space there, or point TMPDIR at a larger disk")
        size = self.size() if up_to is None else min(up_to, self.size())
        if record.kind == "append":
            self._append(self._store(), size, last)
            return
        if record.kind == "database":
            is_still = last and not any(os.path.exists(self.path + suffix) for suffix in _JOURNALS)
            copier = None if is_still else self._copy_database
        if copier is None:
            self._replace(self.path, size, last, finished=last)
            return
        try:
            copier(copy := self.area.temporary())
            self._replace(copy, os.path.getsize(copy), last, finished=True)
        finally:
            with contextlib.suppress(OSError):
                os.remove(copy)

    def _replace(self, path: str, size: int, last: bool, *, finished: bool) -> None:
        record, url, store = self.record, self.url, self._store()
        with open(path, "rb", buffering=0) as file:
            source, prefix = Source(file.fileno(), 0, size), None
            if record.stored is not None and record.stored <= size:
                if source.slice(0, record.stored).digest().hex() == record.digest:
                    if record.stored == size:
                        return
                    prefix = Prefix(record.generation, record.stored) if record.generation else None
            digest = "" if last else source.digest().hex()
            source.finished_file = path if finished else None
            try:
                generation = store.write(url, source, over=record.over, prefix=prefix)
            except OSError as exc:
                if exc.errno == errno.ESTALE and record.over == ABSENT:
                    raise errors.exists(url) from None
                raise
        if last:
            if self._is_final:
                cache.adopt(store, url, generation, path)
            return
        record.generation, record.stored, record.digest = generation or None, size, digest
        if record.over is not None:
            record.over = generation
        self.save()

    def _append(self, store: Store, size: int, last: bool = False) -> None:
        record, url = self.record, self.url
        while record.sending or record.stored is None or record.stored < size:
            token, stop = record.sending = record.sending or (new_token(), max(size, record.stored or 0))
            self.save()
            with open(self.path, "rb", buffering=0) as file:
                content = Source(file.fileno(), 0, stop)
                content.finished_file = self.path if last and stop == size else None
                whole = None if record.hollow or record.generation is None else (record.generation, content)
                generation = store.append(url, Source(file.fileno(), record.stored or 0, stop), token, whole=whole)
            record.generation = generation or None
            record.stored, record.sending = stop, None
            if last and stop == size:
                if self._is_final and not record.hollow:
                    cache.adopt(store, url, generation, self.path)
                return
            self.save()

    def has_new_commits(self) -> bool:
        """Whether SQLite has written since the last call. Times go back to zero, so that any write shows."""
        written = False
        for path in (self.path, f"{self.path}-wal"):
            with contextlib.suppress(OSError):
                about = os.stat(path)
                if about.st_mtime_ns and about.st_size:
                    with self.locked() as record:
                        if record.state is State.OPEN:
                            record.state = step(record.state, Event.FLUSH)[1]
                            self.save()
                    os.utime(path, ns=(0, 0))
                    written = True
        return written

    def _copy_database(self, target: str) -> None:
        """Through SQLite, which minds its journal. Closing a descriptor of our own on the file would undo its locks."""
        import sqlite3

        def give_up_if_locked(status: int, *_: int) -> None:
            if status in (5, 6):  # SQLITE_BUSY and SQLITE_LOCKED, on which `backup` would wait for ever.
                raise errors.error(errno.EBUSY, "A long transaction has locked the database", self.url)

        try:
            with (
                contextlib.closing(sqlite3.connect(self.path, _BUSY_SECONDS)) as source,
                contextlib.closing(sqlite3.connect(target)) as copy,
            ):
                source.backup(copy, progress=give_up_if_locked)
        except sqlite3.Error as exc:
            raise errors.error(errno.EIO, f"The database could not be copied ({exc})", self.url) from None

    def finish_for_the_dead(self, *, exited_well: bool) -> bool:
        """Returns whether it was one that nothing holds any more."""
        with self.locked() as record:
            if record.state is State.ENDED or self.is_held() or sharing.is_open_for_writing(self.path):
                return record.state is State.ENDED
            try:
                if not self.area.is_from_this_job(record.opened_ns):
                    if unsent := self._unsent_file():
                        kept = unsaved.keep(unsent, self.url)
                        notices.warn(f"an earlier program ended while it was writing {record.url}. That is in {kept}")
                    self.delete()
                elif record.state is State.LEFT_OPEN and exited_well:
                    self.release(Event.DROP)
                else:
                    self.release(Event.CUT, "the process that was writing it did not end well")
            except OSError as exc:
                unsaved.fail_at_exit(self.url, exc)
            return True


def _read(place: Area, name: str) -> Record | None:
    try:
        fields = json.loads(place.get(f"drafts/{name}{_SUFFIX}"))
        return Record(**{**fields, "state": State(fields["state"])}) if fields["version"] == VERSION else None
    except (ValueError, TypeError, KeyError):
        return None


def name_lock(url: object, place: Area | None = None) -> contextlib.AbstractContextManager[bool]:
    """Held while a draft of this name is opened, changed or stored."""
    return locks.held((place or area.current()).file("names", f"{area.key(url)}.lock"))


def named(url: Url) -> list[Draft]:
    """The drafts of this name that are in use, oldest first. Any that a dead process left is finished first."""
    place = area.current()
    found = (Draft.load(place, name) for name in place.get(f"names/{area.key(url)}").decode().split())
    return [each for each in found if each and (each.is_held() or not each.finish_for_the_dead(exited_well=True))]


def every(place: Area) -> list[Draft]:
    found = (Draft.load(place, name.removesuffix(_SUFFIX)) for name in place.names("drafts") if name.endswith(_SUFFIX))
    return sorted(filter(None, found), key=lambda draft: draft.record.opened_ns)


def supersede(url: Url, opened_ns: int | None = None) -> None:
    """Say that a write which began at `opened_ns`, by default now, has been stored."""
    place = area.current()
    for name in place.get(f"names/{area.key(url)}").decode().split():
        earlier = Draft.load(place, name)
        # An appender's lines still belong at the end, and an edit is refused by its own precondition.
        if earlier and earlier.record.opened_ns < (opened_ns or time.time_ns()) and earlier.record.kind == "replace":
            if not earlier.record.over:
                earlier.apply(Event.SUPERSEDE)
