"""Ranged reads of one generation, through the storage client."""

from __future__ import annotations

import re
from dataclasses import replace

import requests

from mlshim._core.urls import Url
from mlshim._storage import crc as _crc
from mlshim._storage import errors, objects
from mlshim._storage.connection import connect, object_path
from mlshim._storage.retry import Backoff, Damaged, Transient, retry
from mlshim._storage.store import KIB, PIECE, STREAMS, Entry, Sink, Snapshot, Unchanged

# The first request doubles as the stat, so a file up to this size costs one request.
HEAD = 256 * KIB


def _get(url: Url, start: int, stop: int, condition: str) -> requests.Response:
    connection = connect()
    query = f"alt=media{condition}"
    # Unless we accept gzip, the service unzips such an object itself, and then ignores Range and checksums.
    headers = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "gzip"}
    response = connection.get(url, f"{connection.base}/download/storage/v1{object_path(url)}?{query}", headers)
    if response.status_code == 304:
        response.raw.drain_conn()  # So that the connection serves again.
        raise Unchanged
    if response.status_code not in (200, 206, 416):
        raise connection.refusal(url, response)
    return response


def _pour(url: Url, response: requests.Response, start: int, stop: int, sink: Sink) -> None:
    connection = connect()
    # A server that ignores the range starts from the top. Some that honour it still answer 200.
    at = start if "Content-Range" in response.headers else 0
    with response:
        while at < stop:
            with connection.translating(url):
                piece = response.raw.read(min(PIECE, (start if at < start else stop) - at), decode_content=False)
            if not piece:
                raise Transient("the connection closed early")
            if at >= start:
                sink(at, piece)
            at += len(piece)


def _described(url: Url, response: requests.Response) -> Entry | None:
    headers = response.headers
    size = headers.get("Content-Range", "").rpartition("/")[2] or headers.get("x-goog-stored-content-length", "")
    if not (size.isdigit() and headers.get("x-goog-generation")):
        return None
    crc = re.search(r"crc32c=([\w+/=]+)", headers.get("x-goog-hash", ""))
    return Entry(
        name=url.name,
        size=int(size),
        generation=int(headers["x-goog-generation"]),
        crc=_crc.decode(crc[1]) if crc else None,
        gzipped=objects.is_read_unzipped(
            url.name, headers.get("Content-Encoding"), headers.get("x-goog-stored-content-encoding")
        ),
    )


class _Ranges(Snapshot):
    streams = STREAMS

    def fetch(self, start: int, stop: int, sink: Sink) -> None:
        backoff = Backoff(self.url)
        at = start

        def advance(offset: int, piece: bytes) -> None:
            nonlocal at
            sink(offset, piece)
            at = offset + len(piece)
            backoff.progress()

        while at < stop:
            try:
                try:
                    response = _get(self.url, at, stop, f"&generation={self.entry.generation}")
                except FileNotFoundError:
                    raise errors.changed(self.url) from None
                served = response.headers.get("x-goog-generation", str(self.entry.generation))
                if response.status_code == 416 or served != str(self.entry.generation):
                    response.close()
                    raise errors.changed(self.url)
                _pour(self.url, response, at, stop, advance)
            except Transient as fault:
                backoff.wait(fault)

    def matches(self, crc: int) -> bool:
        if crc != self.entry.crc:
            # A ranged reply need not carry the whole object's checksum, so ask before blaming the data.
            try:
                self.entry = replace(self.entry, crc=objects.stat(self.url, self.entry.generation).crc)
            except FileNotFoundError:
                raise errors.changed(self.url) from None
        return self.entry.crc in (None, crc)


def snapshot(url: Url, unless: int | None = None) -> Snapshot:
    def attempt() -> Snapshot:
        response = _get(url, 0, HEAD, f"&ifGenerationNotMatch={unless}" if unless else "")
        entry = _described(url, response) if response.status_code != 416 else None
        if entry is None:  # Every range of an empty object is out of range.
            response.close()
            return _Ranges(url, objects.stat(url), b"")
        pieces: list[bytes] = []
        _pour(url, response, 0, min(HEAD, entry.size), lambda _, piece: pieces.append(piece))
        found = _Ranges(url, entry, b"".join(pieces))
        if len(found.head) == entry.size and not found.matches(_crc.extend(0, found.head)):
            raise Damaged
        return found

    return retry(url, attempt)
