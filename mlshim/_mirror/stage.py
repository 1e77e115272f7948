"""A local stand-in for a remote file or folder, for native code that opens paths itself."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import tempfile

from mlshim._core import notices, scratch
from mlshim._core.urls import AnyPath
from mlshim._mirror.draft import keep
from mlshim._mirror.locating import locate
from mlshim._storage import errors, folders, transfers
from mlshim._storage.store import ABSENT, Entry, Source


class Stage:
    """A temporary folder stands for the remote parent, so that files written beside `path` are uploaded too."""

    def __init__(self, path: AnyPath, kind: str) -> None:
        store, url = locate(path)
        found = None if kind == "w" else folders.look(store, url)
        if found is None and kind in ("r", "r+"):
            raise folders.why_no_file(store, url)
        if found is not None and kind == "x":
            raise errors.exists(url)
        if found is None:
            with contextlib.suppress(IsADirectoryError):
                folders.require_writable_name(store, url)
        self._url, self._kind, self._pid = url, kind, os.getpid()
        self._over = ABSENT if kind == "x" else None
        self._folder = tempfile.mkdtemp(".staged", dir=scratch.folder())
        try:
            self.path = str(transfers.child(self._folder, url.basename)) if url.name else self._folder
            if found is None:
                if url.names_folder:
                    os.makedirs(self.path, exist_ok=True)
            elif found.is_folder:
                transfers.copy_entries(url, self.path, transfers.tree(url))
            else:
                self._over = transfers.copy_file(url, self.path)
            self._before = {} if kind == "r" or found is None else self._survey()
        except BaseException:
            self.discard()
            raise

    def _survey(self) -> dict[str, tuple[Entry, bytes]]:
        def digest(entry: Entry) -> bytes:
            if entry.is_folder:
                return b""
            with open(os.path.join(self._folder, entry.name), "rb") as file:
                return Source(file.fileno()).digest()

        return {e.name: (Entry(e.name, e.size), digest(e)) for e in transfers.tree(self._folder) if e.name}

    def upload(self) -> None:
        """Store what changed since the download or the last upload. If that fails, the local copy is kept."""
        if self._kind == "r" or self._pid != os.getpid():
            return
        url, parent = self._url, self._url.parent()
        try:
            now = self._survey()
            if not now and not self._before:
                notices.warn(f"nothing was written to the staged path for {url}, so nothing was stored")
            changed = {name: state[0] for name, state in now.items() if self._before.get(name) != state}
            if self._over is not None and url.basename in changed:
                del changed[url.basename]
                self._upload_over()
            transfers.copy_entries(self._folder, parent, list(changed.values()))
            transfers.delete_entries(parent, dict.fromkeys(self._before.keys() - now.keys()))
        except Exception as exc:
            raise errors.with_kept_copy(exc, keep(self._folder, url), url) from None
        self._before = now

    def _upload_over(self) -> None:
        store, url = locate(str(self._url))
        try:
            with open(self.path, "rb") as file:
                self._over = store.write(url, Source(file.fileno()), over=self._over)
        except OSError as exc:
            if exc.errno == errno.ESTALE and self._over == ABSENT:
                raise errors.exists(url) from None
            raise

    def discard(self) -> None:
        if self._pid == os.getpid():
            shutil.rmtree(self._folder, ignore_errors=True)
