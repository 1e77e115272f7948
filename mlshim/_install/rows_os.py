"""Routes `open`, `os`, `os.path` and `glob`. gzip, zipfile, tarfile, pickle, csv and codecs follow from these."""

from __future__ import annotations

import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

from mlshim._core import lexical
from mlshim._core.lexical import DESCRIPTORS, PREFIX, is_gs
from mlshim._install.routes import Factory, Function, either, load, once_loaded, route
from mlshim._install.table import Patch, Step
from mlshim._mirror import rescue

_CAPABILITIES = ("supports_dir_fd", "supports_fd", "supports_follow_symlinks", "supports_effective_ids")


def _open(original: Function) -> Function:
    def call(*args: Any, **options: Any) -> Any:
        file = args[0] if args else options.get("file")
        if file[:4] == PREFIX if type(file) is str else is_gs(file):
            return load("_files.descriptors.open_path")(*args, **options)
        if DESCRIPTORS and type(file) is int and file in DESCRIPTORS:
            return load("_files.descriptors.open_descriptor")(*args, **options)
        return original(*args, **options)

    return call


def _close(original: Function) -> Function:
    def close(fd: int) -> None:
        if DESCRIPTORS and type(fd) is int and fd in DESCRIPTORS:
            return load("_files.descriptors.os_close")(original, fd)
        return original(fd)

    return close


def _chdir(original: Function) -> Function:
    routed = route("_files.os_calls.chdir")(original)

    def chdir(path: Any) -> None:
        routed(path)
        rescue.note_directory()

    return chdir


def _join(original: Function) -> Function:
    def join(a: Any, *p: Any) -> Any:
        for part in p:
            if part[:4] == PREFIX if type(part) is str else is_gs(part):
                return original(*lexical.from_last_url((a, *p)))
        return original(a, *p)

    return join


def _commonpath(original: Function) -> Function:
    def commonpath(paths: Any) -> Any:
        remote = isinstance(paths, list | tuple) and any(map(is_gs, paths))
        return (lexical.commonpath if remote else original)(paths)

    return commonpath


def _iglob(original: Function) -> Function:
    by_pattern = route("_files.os_calls.iglob", "pathname")(original)

    def iglob(*args: Any, **options: Any) -> Any:
        return (load("_files.os_calls.iglob") if is_gs(options.get("root_dir")) else by_pattern)(*args, **options)

    return iglob


def _declare_capabilities(_: ModuleType) -> Callable[[], None]:
    """shutil and others ask these sets, by identity, whether a function takes `dir_fd` or `follow_symlinks`."""
    added = [
        (able, function)
        for able in (getattr(os, name) for name in _CAPABILITIES)
        for function in (getattr(os, name, None) for name in _OS)
        if function not in able and getattr(function, "__wrapped__", None) in able
    ]
    for able, function in added:
        able.add(function)

    def withdraw() -> None:
        for able, function in added:
            able.discard(function)

    return withdraw


_link = either(route, "_files.os_calls.link")
_normpath = route("_core.lexical.normpath")
_NORMPATH_IS_NATIVE = getattr(os.path.normpath, "__module__", "") == "posix"  # Then it has two names, and keeps both.

_OS: dict[str, Factory] = {
    "open": route("_files.descriptors.os_open"),
    "close": _close,
    "chdir": _chdir,
    "lstat": route("_files.os_calls.stat"),
    "unlink": route("_files.os_calls.remove"),
    "makedirs": route("_files.os_calls.makedirs", "name"),
    **{name: route(f"_files.os_calls.{name}", "top") for name in ("walk", "fwalk")},
    **{name: either(route, "_files.os_calls.rename") for name in ("rename", "replace")},
    **dict.fromkeys(("link", "symlink"), _link),
    **{name: route("_files.os_calls.keep_as_it_is") for name in ("chmod", "chown", "lchown")},
    **{name: route("_files.os_calls.special_file") for name in ("mkfifo", "mknod")},
    **{
        name: route(f"_files.os_calls.{name}")
        for name in "stat access listdir scandir mkdir rmdir remove truncate utime listxattr statvfs readlink".split()
    },
}

_OS_PATH: dict[str, Factory] = {
    "join": _join,
    "commonpath": _commonpath,
    **dict.fromkeys(("normpath", "abspath"), _normpath),
    "realpath": route("_files.os_calls.realpath", "filename"),
    "isabs": route("_files.os_calls.isabs", "s"),
    "isdir": route("_files.os_calls.isdir", "s"),
    "lexists": route("_files.os_calls.exists"),
    **{name: route(f"_files.os_calls.{name}") for name in ("exists", "isfile", "islink")},
}

PATCHES = (
    Patch("io", "open", _open, sweep=True),
    Patch("builtins", "open", _open),
    *(Patch("os", name, factory, sweep=True, optional=True) for name, factory in _OS.items()),
    Step("os", _declare_capabilities),
    *(Patch(os.path.__name__, name, factory, sweep=True) for name, factory in _OS_PATH.items()),
    *([Patch("posix", "_path_normpath", _normpath)] if _NORMPATH_IS_NATIVE else []),
    Patch("glob", "iglob", _iglob, sweep=True),
    *(Patch("fcntl", name, once_loaded("_files.descriptors.lock")) for name in ("flock", "lockf")),
    Step("builtins", lambda _: rescue.start()),
)
