"""Routes absl's parsing of the process's own command line to `mlshim.flags`. `tf.compat.v1.flags` is absl too."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from mlshim.flags import _own
from mlshim.patches._table import Patch


def _tolerant(original: Callable[..., list[str]]) -> Callable[..., list[str]]:
    def call(self: Any, argv: Any, known_only: bool = False) -> list[str]:
        if not (isinstance(argv, list | tuple) and argv and _own.is_own(argv[1:])):
            return original(self, argv, known_only)
        from mlshim.flags._absl import parse

        return parse(self, original, argv, known_only)

    return call


PATCHES = (Patch("absl.flags._flagvalues", "FlagValues.__call__", _tolerant),)
