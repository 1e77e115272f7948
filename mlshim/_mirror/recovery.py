"""Publishing the logs that a dead process had flushed but not yet sent."""

from __future__ import annotations

import contextlib
import glob
import json
import os

from mlshim._core import notices
from mlshim._core.urls import parse
from mlshim._mirror.draft import NOTE_SUFFIX, NOTE_VERSION, keep
from mlshim._mirror.rescue import rescue_for_the_dead
from mlshim._storage.backends import client_store, store_for
from mlshim._storage.store import Source, new_token


def recover(folder: str) -> list[str]:
    """Publish the flushed files that dead processes left in a scratch folder, and return their URLs."""
    published = []
    for note_path in sorted(glob.glob(os.path.join(glob.escape(folder), f"*{NOTE_SUFFIX}"))):
        spool_path = note_path.removesuffix(NOTE_SUFFIX)
        try:
            with open(note_path, encoding="utf-8") as file:
                note = json.load(file)
        except (OSError, ValueError):
            continue
        if note["version"] != NOTE_VERSION or _is_writing(note["pid"]):
            continue
        url = parse(note["url"])
        try:
            store = client_store() if url.is_gs else store_for(url)
            with open(spool_path, "rb") as spool:
                if note["kind"] == "append":
                    token, stop = note["sending"] or (None, note["appended"])
                    if token:
                        store.append(url, Source(spool.fileno(), note["appended"], stop), token)
                    store.append(url, Source(spool.fileno(), stop), new_token())
                else:
                    store.write(url, Source(spool.fileno()), over=note["over"])
            published.append(str(url))
        except OSError as exc:
            with contextlib.suppress(OSError):
                notices.warn(f"could not publish the end of {url} ({exc.strerror}); it is in {keep(spool_path, url)}")
        for path in (note_path, spool_path):
            with contextlib.suppress(OSError):
                os.remove(path)
    rescue_for_the_dead(folder)
    return published


def _is_writing(pid: int) -> bool:
    if os.name != "posix":  # On Windows, signal 0 is Ctrl-C.
        return False
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True
