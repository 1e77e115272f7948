"""Where bytes go that did not become their object, and the exit status that follows from a failed upload."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
import tempfile
from typing import Any

from mlshim._core import identity, lifecycle, notices
from mlshim._core.errors import cause_of
from mlshim._core.urls import Url, is_remote, parse
from mlshim._mirror import area, endings
from mlshim._storage import changes, transfers

_unnoticed: dict[Url | str, str] = {}


def _safe_place(url: Url) -> str:
    """Outside the mirror, which is cleared away."""
    return os.path.join(tempfile.mkdtemp(prefix="mlshim-unsaved-"), url.basename[-60:].strip(".") or "data")


def keep(path: str, url: Url) -> str:
    """Move a file or a folder to a safe place on this machine, and return where."""
    return shutil.move(path, _safe_place(url))


def keep_copy(pieces: Any, url: Url) -> str:
    with open(kept := _safe_place(url), "wb") as out:
        out.writelines(pieces)
    return kept


def set_aside(path: str | None, url: Url, why: str) -> None:
    """For a write that was cut short. `path` is None if nothing had been written. A job's disk goes with the job."""
    said = f"{url} was left as it was, since {why}"
    if path is not None:
        where = keep(path, url)
        own = identity.own_dir() if identity.inside_job() else None
        if own is not None:
            target = f"{own}/unsaved/{identity.current().name}.{area.token()}/{os.path.basename(where)}"
            with contextlib.suppress(OSError):
                _copy(where, parse(target) if is_remote(target) else target)
                shutil.rmtree(os.path.dirname(where))
                where = target
        said += f". What had been written is in {where}"
    notices.warn(said)


def _copy(path: str, target: transfers.Place) -> None:
    if os.path.isdir(path):
        transfers.copy_entries(path, target, transfers.tree(path))
    else:
        if isinstance(target, str):
            os.makedirs(os.path.dirname(target))
        transfers.copy_file(path, target)


def fail_at_exit(url: Url, error: OSError, *, for_good: bool = False) -> None:
    """For a failed upload that the program was not there to be told of. Storing that name later makes up for it."""
    _unnoticed[str(url) if for_good else url] = cause_of(error)
    notices.warn(f"{url} could not be stored: {error.strerror or error}")


def _note_change(url: Url, _: bool) -> None:
    _unnoticed.pop(url, None)


class _FailingFlush:
    """Python exits with status 120 if its last flush of stderr fails. Unlike `os._exit`, that cuts nothing short."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def flush(self) -> None:
        self._stream.flush()
        if sys._getframe().f_back is None:
            raise OSError("a file was not stored")


def end_in_failure() -> None:
    """The last thing that a process does."""
    if not _unnoticed or endings.exit_is_failing():
        return
    url, cause = next(iter(_unnoticed.items()))
    more = f" and {len(_unnoticed) - 1} more" if len(_unnoticed) > 1 else ""
    notices.say(f"mlshim: ending with a failing status, since {url}{more} could not be stored: {cause}\n")
    if lifecycle.in_multiprocessing_child():
        with contextlib.suppress(Exception):
            sys.stdout.flush()
        os._exit(120)
    sys.stderr = _FailingFlush(sys.stderr)


def _at_ending(how: lifecycle.Ending) -> None:
    if _unnoticed and area.is_last_word(how):
        area.leave_all()
        end_in_failure()


changes.listeners.append(_note_change)
lifecycle.after_fork(_unnoticed.clear)
lifecycle.on_ending(lifecycle.Phase.CLEANUP, _at_ending)
lifecycle.after_exit_handlers(end_in_failure)
