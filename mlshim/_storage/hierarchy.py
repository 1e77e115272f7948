"""The folders of a bucket with a hierarchical namespace, which exist by themselves and outlive their objects.

An account that may not see them gets what a flat bucket would give.
"""

from __future__ import annotations

import contextlib
import errno
import time
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

from mlshim._core.urls import Url
from mlshim._storage import changes, errors, objects
from mlshim._storage.connection import connect
from mlshim._storage.retry import Transient, retry
from mlshim._storage.store import Entry

_POLL_SECONDS = 0.2

_known: dict[tuple[str, str], bool] = {}
"""By endpoint and bucket. A bucket's namespace is fixed when it is made."""


def _call(url: Url, method: str, path: str, query: dict[str, Any] | None = None, body: Any = None) -> Any:
    return retry(url, lambda: connect().call(url, method, f"/b/{url.bucket}/{path}", query, body))


def _path(folder: Url) -> str:
    return f"folders/{quote(folder.name, safe='')}"


def is_on(folder: Url) -> bool:
    key = (connect().base, folder.bucket)
    if key not in _known:
        try:
            # With the prefix, the right to list that folder is enough.
            layout = _call(folder, "GET", "storageLayout", {"prefix": folder.name or None})
        except PermissionError:
            return False
        except TimeoutError:
            raise
        except OSError:  # An emulator may not know the call.
            layout = {}
        _known[key] = bool((layout.get("hierarchicalNamespace") or {}).get("enabled"))
    return _known[key]


def listing(folder: Url, start: str = "") -> Iterator[Entry]:
    """The folder itself and all those within it, in order, named as their markers would be."""
    query: dict[str, Any] = {"prefix": folder.name, "startOffset": folder.name + start if start else None}
    with contextlib.suppress(PermissionError):
        while is_on(folder):
            page = _call(folder, "GET", "folders", query)
            for item in page.get("items", ()):
                yield Entry(item["name"][len(folder.name) :], mtime_ns=objects.nanoseconds(item["createTime"]) or 0)
            query["pageToken"] = page.get("nextPageToken")
            if not query["pageToken"]:
                return


def delete(folder: Url) -> bool:
    """False if there was none. Raises ENOTEMPTY."""
    if not is_on(folder):
        return False
    try:
        objects.unless_done(folder, "DELETE", f"/b/{folder.bucket}/{_path(folder)}", {})
    except FileNotFoundError:
        return False
    except FileExistsError:
        raise errors.error(errno.ENOTEMPTY, "This folder is not empty", folder, "use shutil.rmtree") from None
    changes.removed(folder)
    return True


def rename(source: Url, target: Url) -> bool:
    """Atomically, to a name that is free. False, with nothing moved, where the account may not."""
    path = f"/b/{source.bucket}/{_path(source)}/renameTo/{_path(target)}"

    in_doubt = False

    def attempt() -> None:
        nonlocal in_doubt
        try:
            operation = connect().call(source, "POST", path)
        except (Transient, FileNotFoundError, FileExistsError) as exc:
            in_doubt |= isinstance(exc, Transient)
            if in_doubt and _has_moved(source, target):  # A try that got no reply has arrived.
                return
            raise
        if "error" in operation or not (operation.get("done") or _has_moved(source, target)):
            why = operation.get("error", {}).get("message", "it gave no reason")
            raise errors.error(errno.EIO, f"The service undid the rename to {target} ({why})", source, "try again")

    try:
        if target.parent().name:
            with contextlib.suppress(FileExistsError, PermissionError):
                _call(target, "POST", "folders", {"recursive": "true"}, {"name": target.parent().name})
        retry(source, attempt)
    except PermissionError:
        return False
    return True


def _has_moved(source: Url, target: Url) -> bool:
    """Once no rename is under way. The folders are asked, since following the operation takes a further role."""

    def describe(folder: Url) -> objects.Resource:
        try:
            return _call(folder, "GET", _path(folder))
        except FileNotFoundError:
            return {}

    while True:
        left, arrived = describe(source), describe(target)
        if "pendingRenameInfo" not in left | arrived:
            return bool(arrived and not left)
        time.sleep(_POLL_SECONDS)
