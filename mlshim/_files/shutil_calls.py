"""The functions of `shutil`, with their own signatures. They copy inside the service, and many files at a time."""

from __future__ import annotations

import errno
import os
import shutil
import sys
from collections.abc import Callable, Iterable
from typing import Any

from mlshim import fs
from mlshim._core import lexical
from mlshim._core.urls import AnyPath
from mlshim._files import entries, os_calls
from mlshim._files.staging import staged
from mlshim._mirror import view
from mlshim._mirror.locating import locate
from mlshim._storage import errors, transfers
from mlshim._storage.store import Entry

_Ignore = Callable[[Any, list[str]], Iterable[str]]


def copyfile(src: AnyPath, dst: AnyPath, *, follow_symlinks: bool = True, keep_time: bool = False) -> Any:
    target = view.place(dst)
    if view.place(src) == target:
        raise shutil.SameFileError(f"{os.fspath(src)!r} and {os.fspath(dst)!r} are the same file")
    if not follow_symlinks and os.path.islink(src):
        os_calls.link(src, dst)
    source = view.readable(src)
    if lexical.is_gs(source) and source.endswith("/"):
        raise errors.is_a_folder(source)
    fs._copy_file(fs._place(source), fs._place(target), keep_time=keep_time)
    return dst


def copy(src: AnyPath, dst: AnyPath, *, follow_symlinks: bool = True) -> Any:
    """An object has no permission bits to copy."""
    return copyfile(src, _inside_if_folder(src, dst), follow_symlinks=follow_symlinks)


def copy2(src: AnyPath, dst: AnyPath, *, follow_symlinks: bool = True) -> Any:
    return copyfile(src, _inside_if_folder(src, dst), follow_symlinks=follow_symlinks, keep_time=True)


def _inside_if_folder(src: AnyPath, dst: AnyPath) -> Any:
    if fs._is_folder_target(fs._place(view.place(dst))):
        return os.path.join(dst, lexical.like(dst, os.path.basename(os.fsdecode(src))))
    return dst


def move(src: AnyPath, dst: AnyPath, copy_function: object = None) -> Any:
    """The original answers any refused rename by copying and deleting, whatever the refusal was to prevent."""
    if os.path.isdir(dst) and view.place(src).rstrip("/") != view.place(dst).rstrip("/"):
        dst = os.path.join(dst, lexical.like(dst, os.path.basename(os.fsdecode(src).rstrip("/"))))
        if os.path.exists(dst):
            raise shutil.Error(f"Destination path '{os.fsdecode(dst)}' already exists")
    if view.place(dst).rstrip("/").startswith(view.place(src).rstrip("/") + "/") and os.path.isdir(src):
        raise shutil.Error(f"Cannot move a directory '{os.fsdecode(src)}' into itself '{os.fsdecode(dst)}'.")
    os_calls.rename(src, dst)
    return dst


def copytree(
    original: Callable[..., Any],
    src: AnyPath,
    dst: AnyPath,
    symlinks: bool = False,
    ignore: _Ignore | None = None,
    copy_function: Callable[..., object] | None = None,
    ignore_dangling_symlinks: bool = False,
    dirs_exist_ok: bool = False,
) -> Any:
    source, target = view.place(src), view.place(dst)
    plain = copy_function in (None, shutil.copy, shutil.copy2, shutil.copyfile)
    minds_links = (symlinks or ignore_dangling_symlinks) and not lexical.is_gs(source)
    if not plain or minds_links or view.writers_within(source):
        function = copy_function or shutil.copy2
        return original(src, dst, symlinks, ignore, function, ignore_dangling_symlinks, dirs_exist_ok)
    keep_times = copy_function in (None, shutil.copy2)
    if ignore is None and keep_times:
        fs.copytree(source, target, dirs_exist_ok=dirs_exist_ok)
        return dst
    entries = fs._tree(fs._place(source))
    entries = _not_ignored(os.fsdecode(src), entries, ignore) if ignore else entries
    fs.makedirs(target, exist_ok=dirs_exist_ok)
    transfers.copy_entries(fs._place(source), fs._place(target), entries, keep_times=keep_times)
    return dst


def _not_ignored(top: str, entries: list[Entry], ignore: _Ignore) -> list[Entry]:
    children: dict[str, dict[str, Entry]] = {"": {}}
    for entry in entries:
        folder = ""
        *parents, last = entry.name.split("/")
        for name in parents:
            children[folder].setdefault(name, Entry(f"{folder}{name}/"))
            folder += f"{name}/"
            children.setdefault(folder, {})
        if last:
            children[folder][last] = entry
    kept = [Entry("")]
    for entry in kept:  # It grows as folders are kept.
        if entry.is_folder:
            inside = children[entry.name]
            ignored = set(ignore(os.path.join(top, entry.name[:-1]) if entry.name else top, list(inside)))
            kept += [child for name, child in inside.items() if name not in ignored]
    return kept


def rmtree(
    path: AnyPath,
    ignore_errors: bool = False,
    onerror: Callable[..., object] | None = None,
    *,
    onexc: Callable[..., object] | None = None,
    dir_fd: int | None = None,
) -> None:
    try:
        _remove_tree(view.place(path))
    except OSError as exc:
        if ignore_errors:
            return
        if onexc is not None:
            onexc(os.rmdir, path, exc)
        elif onerror is not None:
            onerror(os.rmdir, path, sys.exc_info())
        else:
            raise


def _remove_tree(folder: str) -> None:
    url = locate(folder)[1]
    unstored = [pending for pending in view.writers_within(folder) if pending.draft.url != url.as_file()]
    for pending in unstored:
        pending.forget()
    try:
        fs.rmtree(folder)
    except FileNotFoundError:
        if not unstored and not entries.was_emptied(url):
            raise
    entries.note_removal(url)


def make_archive(
    original: Callable[..., str], base_name: Any, format: str, root_dir: Any, *args: Any, **options: Any
) -> str:
    """For a `root_dir` in a bucket, which some Pythons would make the working directory."""
    if not os_calls.isdir(root_dir):
        os_calls.stat(root_dir)
        raise errors.error(errno.ENOTDIR, "root_dir is a file: pass the folder that holds it", root_dir)
    with staged(view.place(root_dir)) as local:
        return original(base_name, format, local, *args, **options)
