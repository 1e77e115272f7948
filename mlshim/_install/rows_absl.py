"""Routes absl's parsing of the process's own command line to `_flags`. `tf.compat.v1.flags` is absl too."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from mlshim._flags import own
from mlshim._install.table import Patch


def _tolerant(original: Callable[..., list[str]]) -> Callable[..., list[str]]:
    def call(self: Any, argv: Any, known_only: bool = False) -> list[str]:
        if not (isinstance(argv, list | tuple) and argv and own.is_own(argv[1:])):
            return original(self, argv, known_only)
        from mlshim._flags.for_absl import parse

        return parse(self, original, argv, known_only)

    return call


PATCHES = (Patch("absl.flags._flagvalues", "FlagValues.__call__", _tolerant),)
