"""Drafts that native code writes by itself, and may go on writing with no Python file object open."""

from __future__ import annotations

import contextlib
import shutil
import tempfile
import threading
import time
from collections.abc import Iterator
from typing import Literal, TypeVar

from mlshim._core import lifecycle
from mlshim._core.urls import Url
from mlshim._mirror import pending
from mlshim._mirror.draft import Draft, filled
from mlshim._mirror.locating import locate
from mlshim._mirror.pending import Pending
from mlshim._storage import errors, folders
from mlshim._storage.folders import snapshot_of
from mlshim._storage.store import ABSENT, Source

H = TypeVar("H", bound="Held")

_SYNC_SECONDS = 3.0


class Outliving(Pending):
    """A draft that counts as dropped once nothing uses its spool."""

    def __init__(self, draft: Draft, *, publishes: bool) -> None:
        self.guard = threading.RLock()
        """Held while a user opens or closes the spool, when it would wrongly look abandoned."""
        super().__init__(draft, publishes=publishes)

    def in_use(self) -> bool:
        raise NotImplementedError

    def reap(self, _: object = None) -> None:
        if self.is_ours and self.guard.acquire(blocking=False):
            try:
                if self in pending._open and not self.in_use():
                    self.dropped = True
                    Pending.closed(self)
            finally:
                self.guard.release()

    def publish_if_due(self) -> None:
        self.reap()
        if self in pending._open:
            super().publish_if_due()

    def close_as_dropped(self) -> None:
        """Whatever still uses the spool will let go of it only when Python can no longer upload."""
        super().close_as_dropped()
        self.dropped = True
        Pending.closed(self)


class _LiveDraft(Draft):
    """A spool that may change at any moment. While it is in use, what is uploaded is a consistent copy."""

    holder: Held | None = None

    def leave_note(self) -> None:
        """No note: after a crash the spool may be in the middle of a change, and must not replace a sound object."""

    def unlink(self) -> None:
        """Only on release, since native code opens the spool by its name."""
        if self.fd < 0:
            self._remove(*(self.path + suffix for suffix in (self.holder.side_files if self.holder else ())))
            super().unlink()

    def store(self, up_to: int | None = None, *, last: bool = False) -> None:
        with self._lock:
            if self.fd < 0 or self.holder is None:
                return
            if self.holder.is_steady():
                super().store(last=last)
            elif self.holder.may_have_changed():
                try:
                    with tempfile.NamedTemporaryFile(prefix="mlshim-") as copy:
                        self.holder.copy_to(copy.name)
                        self._replace(Source(copy.fileno()), last)
                except BaseException:
                    self.holder.copy_was_lost()
                    raise


class Held(Outliving):
    """One local file for all of a process's native handles on an object, as a local disk would give them."""

    side_files: tuple[str, ...] = ()
    """The suffixes of files that the library keeps beside it."""

    def __init__(self, draft: _LiveDraft) -> None:
        self.path = draft.path
        self._next_sync = 0.0
        self._opening = True
        super().__init__(draft, publishes=True)
        draft.holder = self

    def has_users(self) -> bool:
        raise NotImplementedError

    def in_use(self) -> bool:
        return self._opening or self.has_users()

    def is_steady(self) -> bool:
        """Whether the file can be uploaded as it lies."""
        return not self.in_use()

    def may_have_changed(self) -> bool:
        return True

    def copy_to(self, target: str) -> None:
        shutil.copyfile(self.path, target)

    def copy_was_lost(self) -> None:
        """The last copy did not reach the bucket."""

    def sync(self) -> None:
        """For the library's `flush`. It uploads at once, but flushes in quick succession are left to the background."""
        self.flushed()
        started = time.monotonic()
        if self.is_ours and started >= self._next_sync:
            self.draft.store()
            self._changed = False
            self._published = self.draft.size()
            self._next_sync = self._due = time.monotonic() + max(_SYNC_SECONDS, 5 * (time.monotonic() - started))

    def end(self, how: lifecycle.Ending) -> None:
        super().end(how)
        if how.kind not in ("exit", "error") or lifecycle.in_multiprocessing_child():
            self.forget()  # No exit handler will run after this.

    @contextlib.contextmanager
    def closing(self) -> Iterator[None]:
        """Wraps the library's own `close`."""
        with self.guard:
            yield
            if self.in_use():
                failed, self.failed = self.failed, False
                if not failed and not lifecycle.ending():
                    self.draft.store()
            else:
                self.closed()

    @classmethod
    def at(cls: type[H], local_path: object) -> H | None:
        return next((each for each in list(pending._open) if isinstance(each, cls) and each.path == local_path), None)

    @classmethod
    @contextlib.contextmanager
    def opening(cls: type[H], path: str, mode: Literal["r+", "w", "x", "a"]) -> Iterator[H]:
        """Wraps the library's own `open`, which must have become a user by the end of the block."""
        url = locate(path)[1]
        for held in list(pending._open):
            if isinstance(held, cls) and held.draft.url == url:
                with held.guard:
                    if held in pending._open:
                        yield held
                        return
        held = cls(_start(url, mode))
        try:
            yield held
        except BaseException:
            held.forget()
            raise
        finally:
            held._opening = False


def _start(url: Url, mode: str) -> _LiveDraft:
    store, url = locate(str(url))
    if mode == "r+" or (mode == "a" and folders.file_entry(store, url)):
        snapshot = snapshot_of(store, url)
        draft = _LiveDraft(url, "replace", over=snapshot.entry.generation)
        filled(draft, snapshot)
        return draft
    if mode == "x" and folders.look(store, url):
        raise errors.exists(url)
    folders.require_writable_name(store, url)
    return _LiveDraft(url, "replace", over=None if mode == "w" else ABSENT)
