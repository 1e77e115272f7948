"""The rows that send each flag parser's reading of the process's own command line to `_flags`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from mlshim._flags import own
from mlshim._install.table import Patch, Row, Step


def _argparse(method: str, original: Callable[..., Any]) -> Callable[..., Any]:
    def parse(self: Any, args: Any = None, namespace: Any = None) -> Any:
        words = None if args is None else list(args)
        if not own.is_own(words):
            return original(self, words, namespace)
        from mlshim._flags.parse import parse_unchanged

        return parse_unchanged(self, functools.partial(original, self), method, words, namespace)

    return parse


_ARGPARSE_ROWS: tuple[Row, ...] = (
    Step("builtins", lambda _: own.remember()),
    *(
        Patch("argparse", f"ArgumentParser.{method}", functools.partial(_argparse, method))
        for method in ("parse_args", "parse_known_args", "parse_intermixed_args", "parse_known_intermixed_args")
    ),
)


def _absl(original: Callable[..., list[str]]) -> Callable[..., list[str]]:
    def call(self: Any, argv: Any, known_only: bool = False) -> list[str]:
        if not (isinstance(argv, list | tuple) and argv and own.is_own(argv[1:])):
            return original(self, argv, known_only)
        from mlshim._flags.for_absl import parse

        return parse(self, original, argv, known_only)

    return call


# `tf.compat.v1.flags` is absl too.
_ABSL_ROWS = (Patch("absl.flags._flagvalues", "FlagValues.__call__", _absl),)


def _click(original: Callable[..., list[str]]) -> Callable[..., list[str]]:
    def parse_args(self: Any, ctx: Any, args: list[str]) -> list[str]:
        # Subcommands' words are repaired with their group's. Shell completion parses resiliently, and in silence.
        if ctx.parent is None and not ctx.resilient_parsing and own.is_own(args):
            from mlshim._flags.for_click import repair_words

            args = repair_words(ctx, args)
        return original(self, ctx, args)

    return parse_args


_CLICK_ROWS = (Patch("click.core", "Command.parse_args", _click),)

FLAGS: tuple[Row, ...] = (*_ARGPARSE_ROWS, *_ABSL_ROWS, *_CLICK_ROWS)
