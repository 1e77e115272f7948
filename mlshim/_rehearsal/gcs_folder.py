"""A job's `/gcs`: a plain folder, which native code can use too, that is kept the same as the local cloud's buckets."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterable
from pathlib import Path

from mlshim._rehearsal.buckets import STORING, SeededBuckets
from mlshim.testing._faults import Record
from mlshim.testing._messages import Call, Reply, Request

MOUNT = "/gcs"


def url_at(path: str) -> str:
    return "gs://" + os.path.normpath(path).removeprefix(f"{MOUNT}/")


def record(op: str, url: str, status: int) -> Record:
    """The request that the real mount would have made."""
    bucket, _, name = url.removeprefix("gs://").partition("/")
    return Record(op, "", bucket, name, "mount", None, status)


class GcsFolder:
    def __init__(self, buckets: SeededBuckets, folder: Path) -> None:
        self.folder, self._buckets, self._cloud = folder, buckets, buckets.cloud
        self._lock = threading.RLock()
        self._stamps: dict[str, tuple[int, int]] = {}
        """Of each file that equals its object, by its URL."""
        folder.mkdir()
        for name in buckets.names:
            (folder / name).mkdir()
        self._fetch(self._objects())
        self._cloud._server.wrappers.append(self._around)

    def _objects(self) -> list[str]:
        return [url for name in self._buckets.names for url in self._cloud.list(f"gs://{name}/")]

    def _around(self, request: Request, call: Call) -> Reply:
        if call.bucket and call.name is not None:
            url = f"gs://{call.bucket}/{call.name}"
            self.store(url) if call.op == "list" else self._store([url])
        reply = call.run()
        if call.op in (*STORING, "delete") and reply.status < 300:
            with self._lock:
                # A move's request names only its target.
                gone = self._stamps.keys() - self._objects() if call.op == "move" else ()
                self._fetch([url, *gone])
        return reply

    def _path(self, url: str) -> Path | None:
        parts = url.removeprefix("gs://").removesuffix("/").split("/")
        return None if {"", ".", ".."} & set(parts) or "\0" in url else self.folder.joinpath(*parts)

    def _stamp(self, url: str) -> tuple[int, int] | None:
        path = self._path(url)
        if not path or url.endswith("/") or not os.path.isfile(path):
            return None
        return path.stat().st_mtime_ns, path.stat().st_size

    def _fetch(self, urls: Iterable[str]) -> None:
        for url in urls:
            if not (path := self._path(url)) or self._stamp(url) != self._stamps.get(url):
                continue  # The trainer is writing it there.
            with contextlib.suppress(OSError):  # As on the mount, an object cannot show where a folder has its name.
                try:
                    data = self._cloud.get(url)
                except FileNotFoundError:
                    self._stamps.pop(url, None)
                    path.unlink()
                    continue
                (path if url.endswith("/") else path.parent).mkdir(parents=True, exist_ok=True)
                if not url.endswith("/"):
                    (arriving := self.folder.with_suffix(".part")).write_bytes(data)
                    arriving.replace(path)
                    self._stamps[url] = self._stamp(url) or (0, 0)

    def store(self, prefix: str = "gs://") -> None:
        """Bring to the buckets what was changed in the folder, as far as it starts with `prefix`."""
        top = (prefix != "gs://" and self._path(prefix.rpartition("/")[0])) or self.folder
        files = (os.path.join(parent, name) for parent, _, names in os.walk(top) for name in names)
        with self._lock:
            urls = {*self._stamps, *(f"gs://{os.path.relpath(file, self.folder)}" for file in files)}
            self._store(sorted(url for url in urls if url.startswith(prefix)))

    def _store(self, urls: Iterable[str]) -> None:
        for url in urls:
            with self._lock, contextlib.suppress(OSError, ValueError):  # It has just gone, or is no object's name.
                if (stamp := self._stamp(url)) == self._stamps.get(url):
                    continue
                made = record("write" if stamp else "delete", url, 200)
                self._stamps.update({url: stamp}) if stamp else self._stamps.pop(url)
                if made.bucket in self._buckets.read_only:
                    made.status = 403
                elif stamp:
                    self._buckets.add(str(made.bucket))
                    self._cloud.put(url, (self.folder / url.removeprefix("gs://")).read_bytes())
                else:
                    self._cloud.delete(url)
                self._cloud.requests.append(made)
