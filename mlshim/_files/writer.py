"""File objects for writing: CPython's own raw, buffered and text layers over a draft.

The subclasses change no result. They only tell the mirror why the file is being flushed or closed.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import io
import os
import sys
import threading
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import IO, Any

from mlshim._files import locking
from mlshim._mirror import cache, endings, view
from mlshim._mirror.draft import Draft
from mlshim._mirror.holds import Hold
from mlshim._mirror.states import Event

# Where gzip, bz2, lzma, zipfile and the io module keep the file that they write to.
_INNER = ("buffer", "raw", "fileobj", "_fp", "fp")


class FileHold(Hold):
    def __init__(self, draft: Draft, *, flush_owes: bool) -> None:
        self.flush_owes = flush_owes
        self.leaving: tuple[Event, FrameType | None] = (Event.CLOSE, None)
        """Why the handle is about to be closed and, if it was dropped, by whom."""
        self.entered_by: threading.Thread | None = None
        """The thread whose `with` block holds it."""
        self.layers: list[IO[Any]] = []
        """The layers under the caller's handle. Held here, or the collector could close them before it has flushed."""
        self.handle: weakref.ref[IO[Any]] | None = None
        self.quiet = 0
        super().__init__(draft)
        locking.watch()

    @contextlib.contextmanager
    def quietly(self) -> Iterator[None]:
        """Calls inside this block are the io module's own."""
        self.quiet += 1
        try:
            yield
        finally:
            self.quiet -= 1

    def flush_buffers(self) -> None:
        if self.handle and (handle := self.handle()):
            with self.quietly():
                handle.flush()

    def close_handle(self) -> None:
        """Python would close a gzip or zip file that was left open only after the last chance to store it."""
        if self.handle and (handle := self.handle()) and not handle.closed and self.fate()[0] is Event.DROP:
            for wrapper in _wrappers(handle):
                wrapper.close()
        self.flush_buffers()

    def is_being_written(self) -> bool:
        thread = self.entered_by
        return thread is not None and thread is not threading.current_thread() and thread.is_alive()

    def raw_closed(self) -> None:
        (event, frame), self.leaving, self.handle = self.leaving, (Event.CLOSE, None), None
        self.layers.clear()
        self.entered_by = None
        if event is Event.DROP:
            self.dropped(frame)
        else:
            self.closed(failed=event is Event.CUT)


@functools.cache
def _file_objects() -> dict[int, list[weakref.ref[Any]]]:
    """By the ID of the file that each writes to."""
    kinds = (io.IOBase.__mro__[1], getattr(sys.modules.get("zipfile"), "ZipFile", io.IOBase))
    # Those that finish their file when they are finalised. The type is asked, since a proxy would load its target.
    found: dict[int, list[weakref.ref[Any]]] = {}
    for file in (each for each in gc.get_objects() if issubclass(type(each), kinds)):
        with contextlib.suppress(Exception):
            for inner in {id(getattr(file, name, None)) for name in _INNER} - {id(file)}:
                found.setdefault(inner, []).append(weakref.ref(file))
    return found


def _wrappers(handle: object) -> list[Any]:
    """Outermost first."""
    chain = [handle]
    for inner in chain:
        chain += [file for each in _file_objects().get(id(inner), ()) if (file := each()) and file not in chain]
    return chain[:0:-1]


class _Handle:
    """Comes first in each layer's bases."""

    _hold: FileHold

    def __enter__(self) -> Any:
        self._hold.entered_by = threading.current_thread()
        return super().__enter__()  # type: ignore[misc]

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if endings.means_failure(error):
            self._hold.leaving = (Event.CUT, None)
        elif isinstance(error, GeneratorExit):  # Only its consumer knows whether that is for a crash.
            self._hold.leaving = (Event.DROP, endings.consumer(sys._getframe(1)))
        self.close()

    def __del__(self) -> None:
        try:
            if not self.closed:  # type: ignore[attr-defined]
                self._hold.leaving = (Event.DROP, sys._getframe().f_back)
                self.close()
        except (AttributeError, TypeError, ValueError):
            pass  # It was never set up, or is detached, or the interpreter has torn our modules down.

    def close(self) -> None:
        hold = self._hold
        if not hold.is_ours and hold.leaving[0] is Event.DROP and hold.layers:
            # What is buffered here is a copy of the parent's. With the raw layer closed first, it is never written.
            hold.layers[0].close()
        with hold.quietly():
            super().close()  # type: ignore[misc]

    def _is_callers(self) -> bool:
        hold = self._hold
        return not hold.quiet and hold.handle is not None and hold.handle() is self

    def _confirm_length(self) -> None:
        draft = self._hold.draft
        if draft.is_guess and self._is_callers() and view.confirm_length(draft):
            os.lseek(super().fileno(), 0, os.SEEK_END)  # type: ignore[misc]

    def tell(self) -> int:
        self._confirm_length()
        with self._hold.quietly():
            return super().tell()  # type: ignore[misc]

    def seek(self, *args: Any) -> int:
        self._confirm_length()
        with self._hold.quietly():
            return super().seek(*args)  # type: ignore[misc]

    def fileno(self) -> int:
        self._confirm_length()
        fd = super().fileno()  # type: ignore[misc]
        self._hold.lent = True
        locking.by_descriptor[fd] = self._hold
        return fd


class _Layer(_Handle):
    def detach(self) -> Any:
        with self._hold.quietly():
            inner = super().detach()  # type: ignore[misc]
        self._hold.layers.remove(inner)
        self._hold.handle = weakref.ref(inner)
        return inner

    def truncate(self, *args: Any) -> int:
        self._confirm_length()
        with self._hold.quietly():
            return super().truncate(*args)  # type: ignore[misc]


class _Owing:
    _hold: FileHold

    def flush(self) -> None:
        super().flush()  # type: ignore[misc]
        if self._hold.flush_owes and not self._hold.quiet:
            self._hold.flushed()


class Raw(_Owing, _Handle, io.FileIO):
    def __init__(self, hold: FileHold, mode: str, name: str | bytes | int) -> None:
        """A descriptor is taken over, with its number and offset, which its first owner may go on using."""
        # The draft exists, and already holds what the mode starts with.
        fd = name if isinstance(name, int) else None
        opener = None if isinstance(name, int) else lambda path, flags: os.open(path, flags & ~(os.O_EXCL | os.O_TRUNC))
        super().__init__(hold.draft.path if fd is None else fd, mode, opener=opener)
        self._hold = hold
        self.name = name

    def write(self, data: Any) -> int:
        try:
            return cache.with_room(lambda: io.FileIO.write(self, data))
        except io.UnsupportedOperation:
            raise
        except OSError as exc:
            self._hold.draft.spoil(exc)  # Even if the caller carries on, these bytes are missing.
            raise

    def truncate(self, size: int | None = None) -> int:
        self._confirm_length()
        draft = self._hold.draft
        if draft.record.kind == "append" and 0 <= (self.tell() if size is None else size) < (draft.record.stored or 0):
            draft.make_whole()
        return super().truncate(size)

    def close(self) -> None:
        if not self.closed:
            locking.by_descriptor.pop(io.FileIO.fileno(self), None)
            with self._hold.quietly():
                io.FileIO.close(self)
            try:
                self._hold.raw_closed()
            finally:
                locking.unlock(self._hold)


class BufferedWriter(_Owing, _Layer, io.BufferedWriter):
    pass


class BufferedRandom(_Owing, _Layer, io.BufferedRandom):
    pass


class TextWriter(_Layer, io.TextIOWrapper):
    """Its flushes reach the buffered layer, which tells of them; line buffering does so too."""

    def reconfigure(self, **options: Any) -> None:
        with self._hold.quietly():
            super().reconfigure(**options)
