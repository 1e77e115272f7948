"""Renaming a folder, which in a bucket takes a request for each object, so that a preemption cannot leave half of one.

The intent is recorded in the job dir first. Whoever finds a record carries it out, and doing so twice, or beside its
owner, is harmless: each step names the generation that it takes, and replaces nothing.
"""

from __future__ import annotations

import contextlib
import errno
import json
import os
import shutil
import threading
from dataclasses import asdict, dataclass

from mlshim._core import identity, lifecycle, notices, settings
from mlshim._core.threads import run_all
from mlshim._core.urls import Url, is_remote, parse
from mlshim._storage import changes, own, retry, transfers
from mlshim._storage.backends import client_store, store_for
from mlshim._storage.reader import Reader
from mlshim._storage.store import ABSENT, BATCH, PARTS, Entry, new_token
from mlshim._storage.transfers import Place

_VERSION = 1
_LOOK_SECONDS = 10.0
_LARGEST_RECORD = 256 << 20

_looked = False
_looking = threading.RLock()


@dataclass(frozen=True)
class _Intent:
    source: str
    target: str | None
    """None once everything has been copied to a disk, and only the source is left to delete."""
    generations: dict[str, int]
    """Of the source's objects, by their names inside it."""
    version: int = _VERSION


def rename_folder(source: Place, target: Place, entries: list[Entry]) -> None:
    """The target must be empty. The source stays whole until the target is."""
    records = _records_folder()
    if isinstance(source, Url) and source.is_gs and isinstance(target, Url) and target.is_gs and _has_generations():
        if not _renamed_at_once(source.as_folder(), target.as_folder(), entries):
            _run(_Intent(str(source), str(target), {entry.name: entry.generation for entry in entries}), records)
    elif isinstance(source, Url):
        copied = transfers.copy_entries(source, target, entries)
        generations = {entry.name: copied.get(entry.name) or entry.generation for entry in entries}
        _run(_Intent(str(source), None, generations), records if source.is_gs and _has_generations() else None)
    else:
        assert isinstance(target, Url)
        _upload(source, target, entries, records)
        shutil.rmtree(source)


def _renamed_at_once(source: Url, target: Url, entries: list[Entry]) -> bool:
    from mlshim._storage import hierarchy

    if source.root != target.root or not (source.name and target.name and hierarchy.is_on(source)):
        return False
    if any(entry.name for entry in client_store().list(target, probe=True)):
        return False  # Write-back is trying again, or another writer has come. Object by object, nothing is replaced.
    with contextlib.suppress(FileNotFoundError, PermissionError):
        client_store().delete(target)
    if not hierarchy.rename(source, target):
        return False
    for entry in entries:
        changes.removed(source.child(entry.name))
        changes.stored(target.child(entry.name), None)
    return True


def _has_generations() -> bool:
    return settings.backend() != "gfile"


def _upload(source: str, target: Url, entries: list[Entry], records: str | None) -> None:
    """The next machine will not have the files, so they gather out of sight until all have arrived."""
    if records and target.is_gs and _has_generations():
        from mlshim._storage import parts

        if parts.allowed(target):
            waiting = Url(target.root, f"{PARTS}{new_token()}{new_token()}/")
            try:
                transfers.copy_entries(source, waiting, entries)
                _run(_Intent(str(waiting), str(target), _generations(waiting)), records)
            except OSError:
                with contextlib.suppress(OSError):
                    transfers.delete_entries(waiting, _generations(waiting))
                raise
            return
    transfers.copy_entries(source, target, entries)


def _generations(folder: Url) -> dict[str, int]:
    return {entry.name: entry.generation for entry in transfers.tree(folder)}


def _run(intent: _Intent, records: str | None) -> None:
    record = records and _record(intent, records)
    made: list[str] = []
    try:
        _fill_target(intent, made)
    except BaseException as exc:
        # A rename that fails changes nothing. But a process that is told to stop may have no time to take it back.
        if intent.target and (isinstance(exc, Exception) or not record):
            with contextlib.suppress(OSError):
                _forget(record)
                source = parse(intent.source)
                if not source.name.startswith(PARTS):  # Someone who found the record may have deleted originals.
                    left = _generations(source)
                    made = [name for name in made if left.get(name) == intent.generations[name]]
                transfers.delete_entries(parse(intent.target), dict.fromkeys(made))
        raise
    transfers.delete_entries(parse(intent.source), intent.generations)
    _forget(record)


def _fill_target(intent: _Intent, made: list[str]) -> None:
    if intent.target is None:
        return
    source, target, store = parse(intent.source), parse(intent.target), client_store()

    def bring(name: str) -> None:
        origin, goal = source.child(name), target.child(name)
        try:
            if origin.names_folder and not intent.generations[name]:  # A hierarchical bucket's, which is no object.
                transfers.make_marker(goal, store)
            elif source.name.startswith(PARTS):  # Unlike a delete, a move leaves nothing to bill under soft delete.
                store.move(origin, goal, over=ABSENT)
            else:
                store.copy(origin, goal, generation=intent.generations[name], over=ABSENT, keep_time=True)
            made.append(name)
        except OSError as exc:
            if exc.errno not in (errno.ENOENT, errno.ESTALE):
                raise
            left, arrived = (_entry(url) for url in (origin, goal))
            if left and (not arrived or (left.size, left.crc) != (arrived.size, arrived.crc)):
                raise  # Otherwise this step has been done, or the object has been deleted since.

    run_all(bring, [name for name in intent.generations if source.child(name).name and target.child(name).name], BATCH)


def _entry(url: Url) -> Entry | None:
    try:
        return client_store().stat(url)
    except FileNotFoundError:
        return None


def _records_folder() -> str | None:
    own = identity.own_dir()
    if own is None or settings.is_tool() or not (own.startswith("gs://") or identity.inside_job()):
        return None
    return f"{own}/renames"


def _record(intent: _Intent, records: str) -> str | None:
    path = f"{records}/{identity.current().name}.{new_token()}.json"
    try:
        own.put(path, json.dumps(asdict(intent)).encode(), settings.storage_deadline())
    except OSError as exc:
        notices.warn_once(
            f"a preemption could leave a folder half renamed, since {records} cannot be written: {exc.strerror}"
        )
        return None
    return path


def _forget(record: str | None) -> None:
    if record:
        with contextlib.suppress(OSError):  # Carrying it out again would change nothing.
            store_for(parse(record)).delete(parse(record)) if is_remote(record) else os.remove(record)


def finish_interrupted() -> None:
    """Carry out the renames that were cut short in this job dir. It looks once, and raises no storage error."""
    global _looked
    with _looking:  # Other threads wait, since they are about to look at the folders.
        if _looked:
            return
        _looked = True
        for record in _list_records():
            try:
                _finish(record)
            except FileNotFoundError:
                pass  # Someone else has just done it.
            except (OSError, ValueError) as exc:
                notices.warn(f"could not finish the rename that is recorded in {record}: {exc}")


def _list_records() -> list[str]:
    records = _records_folder()
    if records is None:
        return []
    try:
        if not is_remote(records):
            return [f"{records}/{name}" for name in sorted(os.listdir(records))]
        with retry.within(_LOOK_SECONDS):
            return [f"{records}/{e.name}" for e in client_store().list(parse(records).as_folder()) if not e.is_folder]
    except OSError:
        return []  # The trainer's own first call will say what is wrong with the bucket.


def _finish(record: str) -> None:
    with Reader(client_store().read(parse(record)), record) if is_remote(record) else open(record, "rb") as file:
        fields = json.loads(file.read(_LARGEST_RECORD))
    if (
        not isinstance(fields, dict)
        or fields.get("version") != _VERSION
        or fields.keys() != _Intent.__annotations__.keys()
    ):
        raise ValueError("it is not in a format that this mlshim knows. Upgrade mlshim, or delete it")
    intent = _Intent(**fields)
    try:
        _fill_target(intent, [])
    except OSError as exc:
        if exc.errno == errno.ESTALE:  # The folders have been written to since, so it can never be finished.
            _forget(record)
        raise
    transfers.delete_entries(parse(intent.source), intent.generations)
    _forget(record)
    notices.warn(f"finished the rename of {intent.source} to {intent.target or 'a disk'}, which had been cut short")


def _renew_lock() -> None:
    global _looking
    _looking = threading.RLock()


lifecycle.after_fork(_renew_lock)
