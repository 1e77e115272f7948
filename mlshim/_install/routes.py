"""Factories for patches that send `gs://` paths elsewhere, and all else straight on.

A target is written "module.function" within mlshim, and is imported when the first `gs://` path arrives.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from mlshim._core.lexical import PREFIX, is_gs

Function = Callable[..., Any]
Factory = Callable[[Function], Function]


@functools.cache
def load(target: str) -> Function:
    import pkgutil  # Not needed until a bucket is.

    return pkgutil.resolve_name(":".join(f"mlshim.{target}".rsplit(".", 1)))


def _routed(original: Function, remote: Function, name: str, position: int) -> Function:
    def call(*args: Any, **options: Any) -> Any:
        path = args[position] if len(args) > position else options.get(name)
        if path[:4] == PREFIX if type(path) is str else is_gs(path):  # Every local call pays for this line.
            return remote(*args, **options)
        return original(*args, **options)

    return call


def route(target: str, name: str = "path", position: int = 0) -> Factory:
    """The target takes the original's arguments. `name` and `position` say which of them is the path."""
    return lambda original: _routed(original, lambda *args, **options: load(target)(*args, **options), name, position)


def wrap(target: str, name: str = "path", position: int = 0) -> Factory:
    """As `route`, but the target takes the original first."""

    def factory(original: Function) -> Function:
        return _routed(original, lambda *args, **options: load(target)(original, *args, **options), name, position)

    return factory


def substitute(target: str, name: str = "path", position: int = 0) -> Factory:
    """The target takes `(call, path)`, where `call(other_path)` runs the original with the remaining arguments."""

    def factory(original: Function) -> Function:
        def remote(*args: Any, **options: Any) -> Any:
            if len(args) > position:
                before, path, after = args[:position], args[position], args[position + 1 :]
                return load(target)(lambda other: original(*before, other, *after, **options), path)
            return load(target)(lambda other: original(*args, **{**options, name: other}), options[name])

        return _routed(original, remote, name, position)

    return factory


def either(make: Callable[[str, str, int], Factory], target: str) -> Factory:
    """`route` or `wrap` for a function of `src` and `dst`, if one of the two is in a bucket."""

    def factory(original: Function) -> Function:
        by_source, by_target = make(target, "src", 0)(original), make(target, "dst", 1)(original)
        return lambda *args, **options: (by_source if is_gs(args[0] if args else options.get("src")) else by_target)(
            *args, **options
        )

    return factory


def once_loaded(target: str) -> Factory:
    """For the methods of a staged object, which exists only if the target's module has been loaded to make it."""
    module = f"mlshim.{target}".rpartition(".")[0]

    def factory(original: Function) -> Function:
        def call(*args: Any, **options: Any) -> Any:
            chosen = functools.partial(load(target), original) if module in sys.modules else original
            return chosen(*args, **options)

        return call

    return factory
