"""File objects for writing: CPython's own raw, buffered and text layers over a draft's spool.

The subclasses change no result. They only tell the draft why it is being flushed or closed.
"""

from __future__ import annotations

import io
import os
import threading
import weakref
from typing import Any

from mlshim._mirror import unwinding
from mlshim._mirror.pending import Pending
from mlshim._storage.backends import store_for
from mlshim._storage.reader import download


class _Handle:
    """Comes first in each layer's bases."""

    _pending: Pending

    def __enter__(self) -> Any:
        self._pending.entered_by = threading.current_thread()
        return super().__enter__()  # type: ignore[misc]

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if unwinding.means_failure(error):
            self._pending.failed = True
        elif error is not None:  # An abandoned generator cannot see whether its consumer crashed.
            self._pending.dropped = True
        self.close()

    def __del__(self) -> None:
        try:
            if not self.closed:  # type: ignore[attr-defined]
                self._pending.dropped = True
                self.close()
        except (AttributeError, TypeError, ValueError):
            pass  # It was never set up, or is detached, or the interpreter has torn our modules down.

    def close(self) -> None:
        pending = self._pending
        if not pending.is_ours and pending.dropped and pending.layers:
            # What is buffered here is a copy of the parent's. With the raw layer closed first, it is never written.
            pending.layers[0].close()
        with pending.quiet():
            super().close()  # type: ignore[misc]


class _Layer(_Handle):
    def detach(self) -> Any:
        with self._pending.quiet():
            inner = super().detach()  # type: ignore[misc]
        self._pending.layers.remove(inner)
        self._pending.handle = weakref.ref(inner)
        return inner

    def truncate(self, *args: Any) -> int:
        with self._pending.quiet():
            return super().truncate(*args)  # type: ignore[misc]


class _Publishing:
    _pending: Pending

    def flush(self) -> None:
        super().flush()  # type: ignore[misc]
        self._pending.flushed()


class Spool(_Publishing, _Handle, io.FileIO):
    def __init__(self, pending: Pending, mode: str, name: str | bytes) -> None:
        # The spool exists, and already holds what the mode starts with.
        super().__init__(pending.draft.path, mode, opener=lambda path, flags: os.open(path, flags & ~os.O_EXCL))
        self._pending = pending
        self.name = name

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except io.UnsupportedOperation:
            raise
        except OSError as exc:
            self._pending.draft.broken = exc  # Even if the caller carries on, these bytes are missing.
            raise

    def truncate(self, size: int | None = None) -> int:
        draft = self._pending.draft
        if draft.kind == "append" and 0 <= (self.tell() if size is None else size) < draft.appended:
            # It cuts into what the bucket has, which an appender's spool may hold only as a hole.
            snapshot = store_for(draft.url).read(draft.url)
            with open(draft.path, "r+b", buffering=0) as spool:
                download(snapshot, spool)
            draft.become_replacement(snapshot.entry.generation)
        return super().truncate(size)

    def close(self) -> None:
        if not self.closed:
            with self._pending.quiet():
                io.FileIO.close(self)
            self._pending.closed()


class BufferedWriter(_Publishing, _Layer, io.BufferedWriter):
    pass


class BufferedRandom(_Publishing, _Layer, io.BufferedRandom):
    pass


class TextWriter(_Layer, io.TextIOWrapper):
    """Its flushes reach the buffered layer, which publishes; line buffering does so too."""

    def tell(self) -> int:
        with self._pending.quiet():
            return super().tell()

    def seek(self, *args: Any) -> int:
        with self._pending.quiet():
            return super().seek(*args)

    def reconfigure(self, **options: Any) -> None:
        with self._pending.quiet():
            super().reconfigure(**options)
