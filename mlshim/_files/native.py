"""Handles that native code has on a draft, and may go on using with no Python file object open."""

from __future__ import annotations

import contextlib
import shutil
import threading
from collections.abc import Iterator
from typing import TypeVar

from mlshim._core.urls import AnyPath
from mlshim._mirror import holds, view
from mlshim._mirror.draft import Draft, Kind
from mlshim._mirror.holds import Hold
from mlshim._mirror.locating import locate
from mlshim._mirror.states import Event

H = TypeVar("H", bound="NativeHold")


class NativeHold(Hold):
    """One for all of a process's handles of one library on a draft."""

    kind: Kind = "replace"

    def __init__(self, draft: Draft) -> None:
        self.path = draft.path
        self.guard = threading.RLock()
        """Held while the library opens or closes the file, when it would wrongly look abandoned."""
        self.guard.acquire()
        self.copier = self.copy_to
        super().__init__(draft)

    def has_users(self) -> bool:
        raise NotImplementedError

    def copy_to(self, target: str) -> None:
        shutil.copyfile(self.path, target)

    def in_use(self) -> bool:
        if not self.guard.acquire(blocking=False):
            return True
        try:
            return self.has_users()
        finally:
            self.guard.release()

    @contextlib.contextmanager
    def closing(self, *, failed: bool = False) -> Iterator[None]:
        """Wraps the library's own `close`."""
        with self.guard:
            yield
            if not self.has_users():
                self.closed(failed=failed)
            elif not failed and self.is_ours:
                self.draft.store_for_now(self.copier)

    @classmethod
    def at(cls: type[H], local_path: object) -> H | None:
        return next((each for each in holds.mine() if isinstance(each, cls) and each.path == local_path), None)

    @classmethod
    @contextlib.contextmanager
    def opening(cls: type[H], path: AnyPath, mode: str) -> Iterator[H]:
        """Wraps the library's own `open`, which must have become a user by the end of the block."""
        store, url = locate(path)
        for found in reversed(view.drafts_of(url)):
            if hold := cls.at(found.path):
                with hold.guard:
                    if hold.is_open and hold.has_users():
                        yield hold
                        return
                    hold.let_go(Event.DROP)
        hold = cls(view.open_draft(store, url, mode, kind=cls.kind))
        try:
            yield hold
        except BaseException:
            hold.discard()
            raise
        finally:
            hold.guard.release()
