"""Where native code's writes to `gs://b/x` land, which to the kernel is the relative path `gs:/b/x`.

`gs:` in the working directory is a link to a private folder. That holds the folders that the trainer has made, and what
was written there, and never a cached copy: native code must not take part of a folder for the whole. Each process
that wants the link shares a lock, and the last removes it. `run` waits for this module, so it leaves storage alone.
"""

from __future__ import annotations

import contextlib
import os
import zlib

from mlshim._core import environment, lifecycle, notices
from mlshim._core.lexical import LOCAL_FOLDER
from mlshim._mirror import locks

NOTES = ".notes"
_VARIABLE = "_MLSHIM_WRITE_AREA"
_USERS, _LINKS = ".users", ".links"

_user: int | None = None
_visited: str | None = None  # The link in a later working directory, which goes when this process leaves that.


def path() -> str | None:
    return environment.get(_VARIABLE)


def _prefix() -> str:
    """Jobs share the folder only if a URL means the same to them."""
    cloud = f"{os.environ.get('STORAGE_EMULATOR_HOST')} {os.environ.get('https_proxy')}"
    return f"mlshim-written-{zlib.crc32(cloud.encode()):08x}-"


def target_of(link: str) -> str | None:
    """The folder, if this is a link that mlshim has made."""
    with contextlib.suppress(OSError, ValueError):
        if os.path.basename(target := os.readlink(link)).startswith("mlshim-written-"):
            return target
    return None


def join() -> bool:
    """False where the working directory is read-only, or has a `gs:` of its own."""
    global _user
    if _user is None and locks.BETWEEN_PROCESSES:
        import tempfile

        with contextlib.suppress(OSError):
            link = os.path.abspath(f"./{LOCAL_FOLDER}")
            with locks.held(f"{tempfile.gettempdir()}/mlshim-link-{zlib.crc32(os.fsencode(link)):08x}.lock", 5):
                if folder := path() or _found_or_made(link):
                    _user = locks.take(os.path.join(folder, _USERS), shared=True)
                    os.environ[_VARIABLE] = folder
                    _link(folder)
    return _user is not None


def _has_users(folder: str) -> bool:
    return locks.is_taken(os.path.join(folder, _USERS), shared=True)


def _found_or_made(link: str) -> str | None:
    import tempfile

    if found := target_of(link):
        if _has_users(found):
            return found if os.path.basename(found).startswith(_prefix()) else None
        os.remove(link)
        if os.path.isdir(found) and os.stat(found).st_uid == os.geteuid():
            _clear(found, "an earlier program")
    if os.path.lexists(link) or not os.access(".", os.W_OK):
        return None
    os.mkdir(os.path.join(folder := tempfile.mkdtemp(prefix=_prefix()), NOTES))
    return folder


def _link(folder: str) -> str | None:
    """Returns the link in the working directory, if it is new."""
    with contextlib.suppress(OSError):
        if (link := os.path.abspath(f"./{LOCAL_FOLDER}")).startswith("/gcs/"):
            return None  # On the mount it would be an object in the user's bucket.
        if (found := target_of(link)) and not _has_users(found):
            os.remove(link)
        os.symlink(folder, link)
        with open(os.path.join(folder, _LINKS), "ab") as links:
            links.write(os.fsencode(link) + b"\0")
        return link
    return None


def follow_chdir() -> None:
    global _visited
    if _user is not None and (folder := path()):
        if _visited and target_of(_visited) == folder:
            with contextlib.suppress(OSError):
                os.remove(_visited)
        _visited = _link(folder)


def local(url: object) -> str | None:
    """The path that the kernel makes of a URL. None if there is no link, or the URL would lead out of the folder."""
    folder, text = path(), str(url)
    return f"{folder}/{text[5:]}" if folder and text.startswith("gs://") and "/../" not in f"{text}/" else None


def make_folder(url: object) -> None:
    if folder := local(url):
        with contextlib.suppress(OSError, ValueError):
            os.makedirs(folder, exist_ok=True)


def stamp(file: str) -> str | None:
    """Changes with any write to a file. None for anything else. The change time, since `cp -p` sets the other back."""
    try:
        about = os.lstat(file)
    except OSError:
        return None
    return f"{about.st_ctime_ns}-{about.st_size}-{about.st_ino}" if about.st_mode >> 12 == 0o10 else None


def changed_ns(stamp: str) -> int:
    return int(stamp.partition("-")[0])


def note_of(file: str, folder: str) -> str:
    """Holds the stamp that the file had when it was last dealt with, and the generation that it may replace."""
    import hashlib

    return os.path.join(folder, NOTES, hashlib.sha256(os.fsencode(os.path.normpath(file))).hexdigest()[:32])


def noted(file: str, folder: str) -> list[str]:
    try:
        return os.readlink(note_of(file, folder)).split()
    except OSError:
        return []


def unstored(folder: str, top: str | None = None) -> dict[str, str]:
    """The stamps of the files at or under `top` that have been written since they were last dealt with."""
    files = [top] if top and not os.path.isdir(top) else []
    for inside, folders, names in os.walk(top or folder):
        if inside == folder:
            folders[:], names = [name for name in folders if name != NOTES], []
        files += [os.path.join(inside, name) for name in names]
    return {file: now for file in files if (now := stamp(file)) and [now] != noted(file, folder)[:1]}


def is_last() -> bool:
    """Whether no other process is using the link."""
    global _user
    if _user is None or not (folder := path()):
        return False
    locks.release(_user)
    alone = not _has_users(folder)
    with contextlib.suppress(OSError):
        _user = locks.take(os.path.join(folder, _USERS), shared=True)
    return alone


def leave() -> None:
    global _user
    if _user is not None and (folder := os.environ.pop(_VARIABLE, None)):
        locks.release(_user)
        _user = None
        if not _has_users(folder):
            _clear(folder, "native code")


def _clear(folder: str, writer: str) -> None:
    import shutil

    with contextlib.suppress(OSError), open(os.path.join(folder, _LINKS), "rb") as links:
        for link in map(os.fsdecode, links.read().split(b"\0")):
            if target_of(link) == folder:
                os.remove(link)
    if left := unstored(folder):
        notices.warn(f"{len(left)} of the files that {writer} wrote to gs:// were not stored. They are in {folder}")
    else:
        shutil.rmtree(folder, ignore_errors=True)


def _in_child() -> None:
    global _user, _visited
    _user = _visited = None


lifecycle.after_fork(_in_child)
