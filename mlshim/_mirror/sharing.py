"""Asks the kernel whether a file is still open for writing, through an inherited descriptor or a map."""

from __future__ import annotations

import contextlib
import glob
import os
import signal
import sys


def is_open_for_writing(path: str, *, search: bool = False) -> bool:
    """By any process, this one included. `search` allows a slow way where the file system has no quick one.

    It closes a descriptor on the file, which ends this process's `lockf` locks there.
    """
    if sys.platform != "linux":
        return False
    import fcntl

    try:
        fd = os.open(path, os.O_RDONLY)
    except OSError:
        return False
    try:
        # A lease is refused while there is a writer. One that comes meanwhile is announced by a signal, so choose one
        # that does nothing.
        fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGWINCH)
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except BlockingIOError:
        return True
    except OSError:
        return search and bool(writers(path))
    finally:
        os.close(fd)
    return False


def writers(path: str, among: str = "[0-9]*") -> set[str]:
    """The processes that have a descriptor for writing to it. This is the slow way."""
    real, found = os.path.realpath(path), set()
    for link in glob.glob(f"/proc/{among}/fd/*"):
        with contextlib.suppress(OSError):
            if os.readlink(link) == real and os.lstat(link).st_mode & 0o200:
                found.add(link.split("/")[2])
    return found
