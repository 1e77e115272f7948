"""Telling remote paths from local ones, and splitting them.

`#`, `?`, `%`, `//` and `..` are legal and literal in an object name, so nothing here may use `urlparse` or `normpath`.
"""

from __future__ import annotations

import errno
import os
import re
from typing import NamedTuple

from mlshim._core.lexical import is_mounted, spelled_out

AnyPath = str | bytes | os.PathLike

# pathlib collapses `gs://b` to `gs:/b`. One letter before a colon is a Windows drive.
_REMOTE = re.compile(r"gs:/|[a-z][a-z0-9+.-]+://")
_BUCKET = re.compile(r"[a-z0-9]([a-z0-9._-]*[a-z0-9])?")


class Url(NamedTuple):
    root: str
    """`gs://bucket/`, or `scheme://` for TensorFlow's other file systems."""
    name: str
    """Ends in a slash, or is empty, where it can only mean a folder."""

    def __str__(self) -> str:
        return self.root + self.name

    @property
    def is_gs(self) -> bool:
        return self.root.startswith("gs://")

    @property
    def bucket(self) -> str:
        return self.root[len("gs://") : -1]

    @property
    def names_folder(self) -> bool:
        return not self.name or self.name.endswith("/")

    @property
    def basename(self) -> str:
        return self.name.rstrip("/").rpartition("/")[2]

    def folded(self) -> Url:
        """Without doubled slashes. In TensorFlow's other schemes they may mean something."""
        if self.is_gs and "//" in f"/{self.name}":
            return Url(self.root, re.sub("/+", "/", self.name).lstrip("/"))
        return self

    def as_folder(self) -> Url:
        return self if self.names_folder else Url(self.root, self.name + "/")

    def as_file(self) -> Url:
        return Url(self.root, self.name.rstrip("/"))

    def parent(self) -> Url:
        return Url(self.root, self.name.rstrip("/").rpartition("/")[0]).as_folder()

    def child(self, name: str) -> Url:
        return Url(self.root, self.as_folder().name + name)


def is_remote(path: object) -> bool:
    return isinstance(path, AnyPath) and bool(_REMOTE.match(text := os.fsdecode(path)) or is_mounted(text))


def parse(path: AnyPath) -> Url:
    """Split a path for which `is_remote` holds."""
    import six

    text = spelled_out(six.ensure_text(os.fspath(path), errors="surrogateescape"))
    if "\0" in text:
        raise ValueError("embedded null byte")
    if not text.startswith("gs:/"):
        scheme, _, name = text.partition("://")
        return Url(f"{scheme}://", name)
    bucket, _, name = text.removeprefix("gs:/").removeprefix("/").partition("/")
    if not _BUCKET.fullmatch(bucket):
        why = f"{bucket!r} is not a bucket name (lower-case letters, digits, - _ and .): write gs://BUCKET/NAME"
        raise OSError(errno.EINVAL, why, text)
    try:
        length = len(name.encode())
    except UnicodeEncodeError:
        raise OSError(errno.EINVAL, "An object name must be valid UTF-8: rename it", text) from None
    if length > 1024:
        raise OSError(errno.ENAMETOOLONG, "An object name holds at most 1024 bytes: shorten it", text)
    if name == "..":  # HTTP clients would resolve it, and address the bucket itself.
        raise OSError(errno.EINVAL, "An object cannot be named `..`, and a bucket has no parent: name a file", text)
    if "\r" in name or "\n" in name:
        raise OSError(errno.EINVAL, "An object name cannot hold a line break: strip() the path", text)
    return Url(f"gs://{bucket}/", "" if name == "." else name)
