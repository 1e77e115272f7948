"""Routes click's parsing of the process's own command line to `_flags`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from mlshim._flags import own
from mlshim._install.table import Patch


def _tolerant(original: Callable[..., list[str]]) -> Callable[..., list[str]]:
    def parse_args(self: Any, ctx: Any, args: list[str]) -> list[str]:
        # Subcommands' words are repaired with their group's. Shell completion parses resiliently, and in silence.
        if ctx.parent is None and not ctx.resilient_parsing and own.is_own(args):
            from mlshim._flags.for_click import repair_words

            args = repair_words(ctx, args)
        return original(self, ctx, args)

    return parse_args


PATCHES = (Patch("click.core", "Command.parse_args", _tolerant),)
