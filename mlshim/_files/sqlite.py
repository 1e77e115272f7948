"""`sqlite3.connect` on a staged file. What is committed reaches the bucket within seconds."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import sqlite3
import weakref
from collections.abc import Callable
from typing import Any
from urllib.parse import parse_qs, quote, unquote

from mlshim._core import lifecycle
from mlshim._mirror import view
from mlshim._mirror.held import Held
from mlshim._storage import errors

_FACTORY_POSITION, _URI_POSITION = 4, 6  # Among the arguments after the database.
_BUSY_SECONDS = 5.0


class _HeldDatabase(Held):
    """Watches the file and not `commit`, since autocommit and `with` blocks never call that."""

    side_files = ("-wal", "-shm", "-journal")

    def __init__(self, draft: Any) -> None:
        self.connections: weakref.WeakSet[sqlite3.Connection] = weakref.WeakSet()
        self._unsent = False
        os.utime(draft.path, ns=(0, 0))
        super().__init__(draft)

    def has_users(self) -> bool:
        return bool(self.connections)

    def notice_writes(self) -> None:
        """Times are set back to zero, so that even a write within the same tick of the clock shows."""
        for path in (self.path, f"{self.path}-wal"):
            with contextlib.suppress(OSError):
                details = os.stat(path)
                if details.st_mtime_ns and details.st_size:
                    os.utime(path, ns=(0, 0))
                    self._unsent = True
                    self.flushed()

    def is_steady(self) -> bool:
        # A connection that was dropped, or inherited by a fork, may have left a journal that belongs to the file.
        journals = (f"{self.path}-wal", f"{self.path}-journal")
        return super().is_steady() and not any(map(os.path.exists, journals))

    def may_have_changed(self) -> bool:
        # A commit that is noticed only now may not be visible yet, so it stays unsent for one more round.
        unsent, self._unsent = self._unsent, False
        self.notice_writes()
        return unsent or self._unsent

    def copy_to(self, target: str) -> None:
        def give_up_if_locked(status: int, *_: int) -> None:
            if status in (5, 6):  # SQLITE_BUSY and SQLITE_LOCKED, on which `backup` would wait for ever.
                raise errors.error(errno.EBUSY, "A long transaction has locked the database", self.draft.url)

        try:
            with (
                contextlib.closing(sqlite3.connect(self.path, _BUSY_SECONDS)) as source,
                contextlib.closing(sqlite3.connect(target)) as copy,
            ):
                source.backup(copy, progress=give_up_if_locked)
        except sqlite3.Error as exc:
            raise errors.error(errno.EIO, f"The database could not be copied ({exc})", self.draft.url) from None

    def _discard(self, why: str) -> None:
        """Any write counts as a flush, so only a database that was just read gets here. That needs no warning."""
        self.draft.release()

    def copy_was_lost(self) -> None:
        self._unsent = True

    def reap(self, _: object = None) -> None:
        self.notice_writes()
        super().reap()

    def end(self, how: lifecycle.Ending) -> None:
        self.notice_writes()
        super().end(how)


@functools.cache
def _storing(factory: Any) -> type:
    class Connection(factory):
        _held: _HeldDatabase | None = None

        def close(self) -> None:
            held, self._held = self._held, None
            if held is None or not held.is_ours:
                super().close()
                return
            with held.closing():
                try:
                    super().close()
                except BaseException:
                    self._held = held
                    raise
                held.connections.discard(self)
                held.notice_writes()

    return Connection


def connect(original: Callable[..., Any], database: Any, *args: Any, **options: Any) -> Any:
    if len(args) > _FACTORY_POSITION:
        args = (*args[:_FACTORY_POSITION], _storing(args[_FACTORY_POSITION]), *args[_FACTORY_POSITION + 1 :])
    else:
        options["factory"] = _storing(options.get("factory", sqlite3.Connection))
    is_uri = args[_URI_POSITION] if len(args) > _URI_POSITION else options.get("uri")
    path, query = os.fsdecode(database), ""
    if is_uri:  # `Path.as_uri` gives no `file:` for an object, and Python 3.13's shelve adds a query to that.
        path, _, query = path.partition("?")
    if path.startswith("file:"):
        if not is_uri:
            raise sqlite3.OperationalError(f"{path!r} is a URI: pass uri=True, or leave out `file:`")
        path = unquote(path.removeprefix("file:"))
    must_exist = parse_qs(query).get("mode", [""])[-1] in ("ro", "rw")
    try:
        with _HeldDatabase.opening(view.place(path), "r+" if must_exist else "a") as held:
            connection = original(f"file:{quote(held.path)}?{query}" if is_uri else held.path, *args, **options)
            connection._held = held
            held.connections.add(connection)
    except FileNotFoundError as exc:
        raise sqlite3.OperationalError(f"unable to open database file: {exc}") from None
    return connection
