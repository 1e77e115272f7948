"""`numpy.memmap` on a staged file. Its `filename` is that file's, so joblib's workers map the same memory."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from mlshim._core import lifecycle
from mlshim._mirror import view
from mlshim._mirror.copies import local_copy
from mlshim._mirror.held import Held

_WRITING: dict[str, Any] = {"r+": "r+", "readwrite": "r+", "w+": "w", "write": "w"}


class _HeldMap(Held):
    def __init__(self, draft: Any) -> None:
        self.maps: list[weakref.ref[Any]] = []
        super().__init__(draft)

    def has_users(self) -> bool:
        return any((memory := each()) is not None and not memory.closed for each in self.maps)

    def is_steady(self) -> bool:
        """Maps are often left open, and large. At a clean exit nothing writes, so no second copy is needed."""
        ending = lifecycle.ending()
        return super().is_steady() or (ending is not None and ending.kind == "exit")


def create(original: Callable[..., Any], subtype: type, filename: Any, *args: Any, **options: Any) -> Any:
    mode = args[1] if len(args) > 1 else options.get("mode", "r+")
    if mode not in _WRITING:
        copy = local_copy(filename)
        array = original(subtype, copy.path, *args, **options)
        copy.keep_for(array._mmap)
        return array
    with _HeldMap.opening(view.place(filename), _WRITING[mode]) as held:
        array = original(subtype, held.path, *args, **options)
        held.maps.append(weakref.ref(array._mmap, held.reap))
    return array


def flush(original: Callable[[Any], None], self: Any) -> None:
    original(self)
    # A view's `flush` calls its base's, and one upload is enough.
    if not isinstance(self.base, type(self)) and (held := _HeldMap.at(self.filename)):
        held.sync()


def joblib_load(
    original: Callable[..., Any], filename: Any, mmap_mode: str | None = None, *args: Any, **options: Any
) -> Any:
    """joblib maps only what it takes for a local file. Otherwise it gives arrays whose changes go nowhere."""
    if mmap_mode in _WRITING:
        raise ValueError(
            f"mmap_mode={mmap_mode!r} would change only a local copy of {filename}: "
            "use 'r' or 'c', or load the path that `with mlshim.staged(path, 'r+')` gives"
        )
    copy = local_copy(filename) if mmap_mode else None
    return original(copy.path if copy else filename, mmap_mode, *args, **options)
