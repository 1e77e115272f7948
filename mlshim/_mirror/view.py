"""A bucket as code written for a local disk expects to see it.

There, `a//b` and `a/./b` name `a/b`, and a file exists from the moment it is opened.
"""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterator

from mlshim._core import lexical
from mlshim._core.urls import AnyPath, parse
from mlshim._mirror import pending as _pending
from mlshim._mirror.held import Outliving
from mlshim._mirror.locating import locate
from mlshim._mirror.pending import Pending
from mlshim._storage import errors


def place(path: AnyPath) -> str:
    """The path that storage should be given for this one. A local path stays as it is."""
    text = lexical.spelled_out(os.fsdecode(path))
    if not lexical.is_gs(text):
        return text
    for pending in list(_pending._open):
        if isinstance(pending, Outliving):
            pending.reap()
    if "//" in text[len("gs://") :] and locate(text)[1] == parse(text):
        return text
    return lexical.tidy(text)


def writers(path: str) -> list[Pending]:
    """This process's open files of this name, oldest first."""
    if not lexical.is_gs(path):
        return []
    url = parse(path)
    return [pending for pending in list(_pending._open) if pending.draft.url == url]


def writers_within(path: str) -> list[Pending]:
    """This process's open files of this name, or in the folder of this name."""
    if not lexical.is_gs(path):
        return []
    folder = str(parse(path).as_folder())
    return [pending for pending in list(_pending._open) if f"{pending.draft.url}/".startswith(folder)]


def newest_writer(path: str) -> Pending | None:
    """The open file that knows more than the bucket. `mkstemp`'s unused descriptor, for one, does not."""
    for pending in reversed(writers(path)):
        with contextlib.suppress(OSError):
            if os.path.getsize(pending.draft.path) or not pending.draft.was_stored:
                return pending
    return None


def readable(path: AnyPath) -> str:
    """Where the newest content is: in the bucket, or in the spool of a file that this process is writing."""
    path = place(path)
    pending = newest_writer(path)
    if pending is None:
        return path
    if pending.draft.kind == "replace":
        return pending.draft.path
    pending.draft.store()  # An appender's spool has a hole for what came before.
    return path


@contextlib.contextmanager
def moving(source: str, target: str) -> Iterator[None]:
    """Wraps a rename, so that open files move with it and later writes go to the new name."""
    moved = writers_within(source)
    if moved and not lexical.is_gs(target):
        why = "A file that is still open cannot move out of a bucket: close it first"
        raise errors.error(errno.EBUSY, why, moved[0].draft.url)
    replaced = [pending for pending in writers(target) if pending not in moved]
    with contextlib.ExitStack() as locks:
        for pending in moved:
            locks.enter_context(pending.draft.paused())
            pending.draft.store()
        yield
        for pending in moved:
            rest = str(pending.draft.url)[len(source.rstrip("/")) :]
            pending.draft.move(parse(target.rstrip("/") + rest))
    for pending in replaced:
        pending.forget()
