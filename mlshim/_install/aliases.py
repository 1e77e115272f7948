"""Finds the names under which modules saved an object, as `from os import stat` does."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from types import ModuleType


def swap(pairs: Iterable[tuple[object, object]], *, undoing: bool = False) -> None:
    """Rebind each module-level name for the first of a pair to the second.

    mlshim's own modules keep the originals. So do the modules built into the interpreter (`posix`, `_io`),
    through which the import system works and pickle finds the originals.
    """
    new_for = {id(old): (old, new) for old, new in pairs}  # Holding `old` keeps its id from being used again.
    if not new_for:
        return
    for name, module in list(sys.modules.items()):
        if not issubclass(type(module), ModuleType):
            continue
        if not undoing and (name.partition(".")[0] == "mlshim" or name in sys.builtin_module_names):
            continue
        names = ModuleType.__getattribute__(module, "__dict__")  # `vars` would set off a lazy module's import.
        if not new_for.keys().isdisjoint(map(id, names.values())):
            for key, value in list(names.items()):
                if id(value) in new_for and not (undoing and _is_defined_in(name, value)):
                    names[key] = new_for[id(value)][1]


def _is_defined_in(module: str, value: object) -> bool:
    """A class that served as a replacement keeps its own name."""
    return isinstance(value, type) and value.__module__ == module and module.startswith("mlshim.")
