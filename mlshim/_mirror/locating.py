"""From a path to the back end and the object that it means. Every file call starts here."""

from __future__ import annotations

import contextlib
import os
import re
import time

from mlshim._core import lexical, notices
from mlshim._core.urls import AnyPath, Url, parse
from mlshim._mirror import discovered, freshness, writeback
from mlshim._storage import folders, renames
from mlshim._storage.store import Store

_ODD_PART = re.compile(r"/(?:/|\.\.?(?:/|$))")
_REMEMBER_SECONDS = 10.0

_nothing_under: dict[Url, float] = {}


def locate(path: AnyPath, *, by_name: bool = False) -> tuple[Store, Url]:
    """As on a disk, `a//b`, `a/./b` and `a/c/../b` name `a/b`.

    But TensorFlow takes them literally, and what it wrote must not look missing. So a name that exists is used as is.
    """
    if lexical.is_mounted(os.fsdecode(path)):
        notices.warn_once("this machine has no /gcs mount, so /gcs/BUCKET/NAME is taken for gs://BUCKET/NAME")
    text = lexical.spelled_out(os.fsdecode(path))
    odd = _ODD_PART.search(text, len("gs://")) if lexical.is_gs(text) and "\0" not in text else None
    url = parse(lexical.tidy(text) if odd else text)
    renames.finish_interrupted()
    discovered.collect_under(url)
    store = writeback.store_for(url, by_name=by_name)
    if odd:
        with contextlib.suppress(OSError):
            literal = parse(text)
            if _may_hold_something(store, parse(text[: odd.end()])) and folders.look(store, literal):
                return store, literal
    return store, url


def _may_hold_something(store: Store, start: Url) -> bool:
    """Where answers may be reused, a loop over `root + "/" + name` must not pay three requests for each file."""
    if not start.names_folder or not freshness.is_relaxed():
        return True
    if time.monotonic() < _nothing_under.get(start, 0.0):
        return False
    if folders.is_folder(store, start):
        return True
    if len(_nothing_under) > 1000:
        _nothing_under.clear()
    _nothing_under[start] = time.monotonic() + _REMEMBER_SECONDS
    return False
