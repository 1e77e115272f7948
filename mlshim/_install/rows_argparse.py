"""Routes argparse's parsing of the process's own command line to `_flags`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from mlshim._flags import own
from mlshim._install.table import Patch, Step


def _tolerant(method: str, original: Callable[..., Any]) -> Callable[..., Any]:
    def parse(self: Any, args: Any = None, namespace: Any = None) -> Any:
        words = None if args is None else list(args)
        if not own.is_own(words):
            return original(self, words, namespace)
        from mlshim._flags.parse import parse_unchanged

        return parse_unchanged(self, functools.partial(original, self), method, words, namespace)

    return parse


PATCHES = (
    Step("builtins", lambda _: own.remember()),
    *(
        Patch("argparse", f"ArgumentParser.{method}", functools.partial(_tolerant, method))
        for method in ("parse_args", "parse_known_args", "parse_intermixed_args", "parse_known_intermixed_args")
    ),
)
