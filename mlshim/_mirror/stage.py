"""A local stand-in for a remote file or folder, for native code that opens paths itself."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import time
from collections.abc import Iterable

from mlshim._core import notices
from mlshim._core.threads import run_all
from mlshim._core.urls import AnyPath, Url
from mlshim._mirror import area, cache, draft, unsaved, view, writeback
from mlshim._mirror.draft import Draft
from mlshim._mirror.locating import locate
from mlshim._mirror.states import Event
from mlshim._storage import errors, folders, transfers
from mlshim._storage.store import ABSENT, BATCH, PARTS, Entry, Source, new_token

# What follows a name in the files that belong with it: a shelf's, a checkpoint's, a database's.
_COMPANIONS = (".", "-wal", "-shm", "-journal")
# Reading may leave these behind.
_BY_PRODUCTS = (".pyc", "-shm", ".lock")

_Stamp = tuple[int, int, int]


class Stage:
    """A local folder stands for the remote parent, so that files beside `path` travel with it."""

    def __init__(self, path: AnyPath, mode: str) -> None:
        """`mode` is "r", "r+", "w", "a" or "x"."""
        self._store, url = locate(path)
        self._url, self._mode, self._pid = url, mode, os.getpid()
        self._parent = url.parent()
        if mode not in ("r", "w"):
            writeback.sync()
        found = {} if mode == "w" else self._find()
        if not found and mode in ("r", "r+"):
            raise folders.why_no_file(self._store, url)
        if mode == "x" and any(name == url.basename or name.startswith(url.basename + "/") for name in found):
            raise errors.exists(url)
        if not found:
            with contextlib.suppress(IsADirectoryError):
                folders.require_writable_name(self._store, url)
        self._draft = None if mode == "r" else Draft.create(url, "folder")
        self._generations: dict[str, int] = {}
        try:
            if self._draft is None:
                area.current().join()
                os.mkdir(folder := area.current().temporary())
            self._folder = self._draft.folder if self._draft else folder
            self.path = str(transfers.child(self._folder, url.basename)) if url.name else self._folder
            if url.names_folder:
                os.makedirs(self.path, exist_ok=True)
            self._fetch({} if mode == "x" else found)
            self._before = self._survey() if found else {}
        except BaseException:
            self.discard()
            raise

    def _find(self) -> dict[str, Entry]:
        """By their names in the parent."""
        store, url = self._store, self._url
        found: dict[str, Entry] = {}
        if not url.names_folder:
            if view.newest(url) or (entry := folders.file_entry(store, url)):
                found[url.basename] = Entry(url.basename) if view.newest(url) else entry or Entry(url.basename)
            with contextlib.suppress(*((PermissionError,) if found else ()), FileNotFoundError):
                listed = list(store.list(self._parent, url.basename))
                beside = (e for e in listed if e.name[len(url.basename) :].startswith(_COMPANIONS) and not e.is_folder)
                found |= {entry.name: entry for entry in beside}
                if url.basename in found or not any(entry.name == url.basename + "/" for entry in listed):
                    return found
            if url.basename in found:
                return found
        top = url.basename + "/" if url.name else ""
        with contextlib.suppress(*((FileNotFoundError,) if url.name else ())):
            found |= {top + entry.name: entry for entry in store.list(url.as_folder(), recursive=True)}
        return found if found or url.name else {"": Entry("")}

    def _fetch(self, found: dict[str, Entry]) -> None:
        targets = {name: str(transfers.child(self._folder, name)) for name in found}
        for folder in {os.path.dirname(path) for path in targets.values()}:
            os.makedirs(folder, exist_ok=True)
        # Set back, so that any write changes the time, and what was fetched can be told from what was written.
        latest = time.time_ns() - 2 * 10**9

        def fetch(name: str) -> None:
            url, listed = self._parent.child(name), found[name]
            if open_now := view.local_path(url):
                shutil.copyfile(open_now, targets[name])
            else:
                open(targets[name], "xb").close()
                self._generations[name] = cache.copy_out(self._store, url, targets[name], known=listed)
            os.utime(targets[name], ns=(latest, min(listed.mtime_ns or latest, latest)))

        transfers.by_size(fetch, {name: entry.size for name, entry in found.items() if name and not name.endswith("/")})

    def _survey(self) -> dict[str, _Stamp]:
        stamps = {}
        for entry in transfers.tree(self._folder):
            if entry.name:
                about = os.stat(os.path.join(self._folder, entry.name))
                stamps[entry.name] = (0, 0, 0) if entry.is_folder else (about.st_size, about.st_mtime_ns, about.st_ino)
        return stamps

    def upload(self) -> None:
        """Store what has changed. If that fails, the local copy is kept."""
        if self._pid != os.getpid():
            return
        url = self._url
        with self._draft.locked() if self._draft else contextlib.nullcontext():
            try:
                now = self._survey()
                changed = {name: stamp[0] for name, stamp in now.items() if self._before.get(name) != stamp}
                if self._mode == "r":
                    if written := [name for name, size in changed.items() if size and not name.endswith(_BY_PRODUCTS)]:
                        cause = f"{written[0]} was written to, though it was staged for reading"
                        raise errors.error(errno.EROFS, cause, url, "stage it in mode 'r+' or 'a'")
                    return
                if not now and not self._before:
                    notices.warn(f"nothing was written to the staged path for {url}, so nothing was stored")
                parents = {name[: name.rstrip("/").rfind("/") + 1] for name in now}
                self._send({name: size for name, size in changed.items() if not name.endswith("/")})
                for name in (name for name in changed if name.endswith("/") and name not in parents):
                    transfers.make_marker(self._parent.child(name), self._store)
                gone = {name: self._generations.get(name) for name in self._before.keys() - now.keys()}
                transfers.delete_entries(self._parent, gone)
            except Exception as exc:
                raise errors.with_kept_copy(exc, unsaved.keep(self._folder, url), url) from None
            except BaseException:
                kept = unsaved.keep(self._folder, url)
                notices.warn(f"storing {url} was interrupted. What you wrote is kept in {kept}")
                raise
            finally:
                self.discard()

    def _over(self, name: str) -> int | None:
        """An edit replaces only what it has read."""
        if self._mode == "w" or (self._mode == "x" and name != self._url.basename):
            return None
        return self._generations.get(name, None if name in self._before else ABSENT)

    def _send(self, sizes: dict[str, int]) -> None:
        try:
            if len(sizes) > 1 and self._store.versioned and not writeback.takes(self._url) and self._replaces(sizes):
                self._gather_then_replace(sizes)
            else:
                transfers.by_size(lambda name: self._write(name, self._parent.child(name), self._over(name)), sizes)
        except OSError as exc:
            if exc.errno == errno.ESTALE and self._mode == "x":
                raise errors.exists(self._url) from None
            raise
        for name in sizes:
            draft.supersede(self._parent.child(name))

    def _write(self, name: str, url: Url, over: int | None) -> None:
        with open(path := os.path.join(self._folder, name), "rb") as file:
            source = Source(file.fileno())
            source.finished_file = None if os.path.islink(path) or os.fstat(file.fileno()).st_nlink > 1 else path
            self._store.write(url, source, over=over)

    def _present(self, names: Iterable[str]) -> dict[str, int]:
        """The generations of those that exist."""
        wanted = set(names)
        start = os.path.commonprefix(list(wanted))  # noqa: RUF071 (of names, and not of paths)
        listed = self._store.list(self._parent, start, recursive=any("/" in name for name in wanted))
        return {entry.name: entry.generation for entry in listed if entry.name in wanted}

    def _replaces(self, names: Iterable[str]) -> bool:
        try:
            return bool(self._generations or self._present(names))
        except PermissionError:
            return False

    def _gather_then_replace(self, sizes: dict[str, int]) -> None:
        """So that a failure leaves the whole of the old save, and not half of each."""
        from mlshim._storage import parts

        top = Url(self._url.root, PARTS) if parts.allowed(self._url) else self._parent
        waiting = top.child(f".mlshim-{new_token()}{new_token()}/")
        try:
            transfers.by_size(lambda name: self._write(name, waiting.child(name), ABSENT), sizes)
            present = self._present(sizes) if self._mode != "w" else {}
            for name in sizes:
                if self._over(name) not in (None, present.get(name, ABSENT)):
                    raise errors.changed(self._parent.child(name))
            run_all(
                lambda name: self._store.move(waiting.child(name), self._parent.child(name), over=self._over(name)),
                sizes,
                BATCH,
            )
        except BaseException:
            with contextlib.suppress(OSError):
                transfers.delete_entries(waiting, {e.name: e.generation for e in transfers.tree(waiting)})
            raise

    def cut_short(self, why: str) -> None:
        if self._draft is not None and self._pid == os.getpid():
            self._draft.release(Event.CUT, why)
        self.discard()

    def discard(self) -> None:
        if self._pid == os.getpid():
            self._draft.delete() if self._draft else shutil.rmtree(getattr(self, "_folder", ""), ignore_errors=True)
