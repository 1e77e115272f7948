"""Routes `pathlib`. Most methods follow from `os` once a path keeps both of its slashes."""

from __future__ import annotations

import io
import os
import sys
from typing import Any

from mlshim._core.lexical import PREFIX, from_last_url, is_gs, spelled_out
from mlshim._install.routes import Function, route
from mlshim._install.table import Patch


def _str(original: Function) -> Function:
    def __str__(self: Any) -> str:
        text = original(self)
        return spelled_out(text) if text[:4] == PREFIX else text

    return __str__


def _parse_args(original: Function) -> Function:
    return lambda cls, args: original(cls, from_last_url(args) if len(args) > 1 else args)


def _rtruediv(original: Function) -> Function:
    return lambda self, key: self if isinstance(key, str) and is_gs(self) else original(self, key)


def _make_child(original: Function) -> Function:
    return lambda self, args: self._from_parts(args) if any(map(is_gs, args)) else original(self, args)


# Python 3.10 keeps the functions of `os` in a class.
_SAVED = "stat listdir scandir chmod mkdir unlink link rmdir rename replace symlink readlink".split()
_OF_3_10 = (
    Patch("pathlib", "_NormalAccessor.open", lambda _: io.open),
    *(Patch("pathlib", f"_NormalAccessor.{name}", lambda _, name=name: getattr(os, name)) for name in _SAVED),  # type: ignore[misc]
)
# From 3.12 on, pathlib joins with `os.path.join`.
_BEFORE_3_12 = (
    Patch("pathlib", "PurePath._parse_args", _parse_args),
    Patch("pathlib", "PurePath._make_child", _make_child),
    Patch("pathlib", "PurePath.__rtruediv__", _rtruediv),
)

PATCHES = (
    Patch("pathlib", "PurePath.__str__", _str),
    Patch("pathlib", "PurePath.is_absolute", route("_files.os_calls.isabs", "self")),
    Patch("pathlib", "Path.touch", route("_files.os_calls.touch", "self")),
    *(
        Patch("pathlib", f"Path.{name}", route(f"_files.pathlib_calls.{name}", "self"))
        for name in ("exists", "is_file", "is_dir", "resolve", "as_uri", "mkdir", "glob", "rglob")
    ),
    Patch("pathlib", "Path.walk", route("_files.pathlib_calls.walk", "self"), optional=True),
    *(_OF_3_10 if sys.version_info < (3, 11) else ()),
    *(_BEFORE_3_12 if sys.version_info < (3, 12) else ()),
)
