"""The rehearsal's gs://: which buckets exist, what they start with, and what the trainer did to them."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from mlshim._core import identity
from mlshim._core.errors import UserError
from mlshim._jobspec.spec import JobSpec
from mlshim._rehearsal.observer import under
from mlshim._storage.store import PARTS
from mlshim.testing import LocalCloud
from mlshim.testing._faults import Record
from mlshim.testing._messages import Call, Reply, Request

STORING = ("write", "compose", "copy", "move")
_NAME = r"[a-z0-9](?:[a-z0-9._-]*[a-z0-9])?"


@dataclass(frozen=True)
class Seed:
    """One --bucket option."""

    bucket: str
    prefix: str
    folder: Path | None

    @property
    def url(self) -> str:
        return f"gs://{self.bucket}/{self.prefix}"


def parse_source(text: str) -> Seed:
    name, equals, folder = text.partition("=")
    bucket, _, prefix = name.removeprefix("gs://").partition("/")
    if not re.fullmatch(_NAME, bucket):
        raise UserError(f"{bucket!r} is not a bucket's name: write it as in --bucket my-bucket=./data")
    if equals and not os.path.isdir(os.path.expanduser(folder)):
        raise UserError(f"--bucket {name}= names {folder!r}, which is not a folder")
    return Seed(bucket, prefix.strip("/"), Path(folder).expanduser().resolve() if equals else None)


class SeededBuckets:
    def __init__(self, cloud: LocalCloud, sources: Sequence[Seed]) -> None:
        self.cloud, self.sources = cloud, sources
        self.read_only: set[str] = set()
        try:
            for source in sources:
                self.add(source.bucket)
                if source.folder:
                    cloud.fill(source.url, source.folder)
        except (OSError, ValueError) as exc:
            raise UserError(f"cannot fill the buckets: {exc}") from None
        cloud._server.wrappers.append(self._as_public)

    @property
    def names(self) -> list[str]:
        return sorted(bucket.name for bucket in self.cloud._store.buckets())

    def add(self, name: str) -> None:
        with contextlib.suppress(FileExistsError):
            self.cloud.create_bucket(name)

    def add_named(self, text: str) -> None:
        """Each bucket that `text` names exists, as the real one is taken to."""
        for name in set(re.findall(rf"(?:gs://|(?<![\w/])/gcs/)({_NAME})(?![\w.{{$%-])", text)):
            with contextlib.suppress(ValueError):  # The trainer will hear that there is none.
                self.add(name)

    def _as_public(self, request: Request, call: Call) -> Reply:
        """Only the real bucket knows whether anyone may read an object. The record still shows no account."""
        if call.op in ("read", "stat"):
            request.account = request.account or self.cloud.account
        return call.run()

    def make_read_only(self, name: str) -> None:
        name = name.removeprefix("gs://").rstrip("/")
        if name not in self.names:
            raise UserError(f"--read-only-bucket {name} is in neither the command nor a --bucket option")
        self.read_only.add(name)
        self.cloud.deny(*(f"storage.objects.{verb}" for verb in ("create", "update", "delete")), bucket=name)

    def holds(self, url: str) -> bool:
        """Whether there is an object or a folder at `url`."""
        try:
            return any(under(each, [url]) for each in self.cloud.list(url))
        except (FileNotFoundError, ValueError):
            return False

    def is_filled(self, url: str) -> bool:
        """Whether the user has said what is at `url`."""
        return any(source.folder and f"{url}/".startswith(f"{source.url.rstrip('/')}/") for source in self.sources)

    def stored(self, requests: Iterable[Record]) -> list[str]:
        """The objects that these requests made and that still exist, without the markers of folders."""
        made = {url_of(each) for each in requests if each.op in STORING and succeeded(each)}
        live = (url for name in self.names for url in self.cloud.list(f"gs://{name}/"))
        return [url for url in live if url in made and not url.endswith("/")]


def words_of(spec: JobSpec) -> str:
    """All of a job's text that may name a bucket."""
    words = [word for pool in spec.pools for word in (*pool.words, *pool.env.values(), *pool.packages)]
    return "\n".join([spec.output or "", *words])


def url_of(request: Record) -> str:
    return f"gs://{request.bucket}/{request.name or ''}"


def succeeded(request: Record) -> bool:
    return 200 <= request.status < 300


def is_mlshims(url: str) -> bool:
    """A report, a saved log or part of an upload, which is no output of the trainer's."""
    name = url.split("/", 3)[3]
    return name.startswith(PARTS) or identity.is_in_own_dir(name)


def locate_packages(spec: JobSpec, cloud: LocalCloud, scratch: Path) -> list[Path | None]:
    """Each named package as a local file. None is the one that the sdist of --package-path stands in for."""
    found: list[Path | None] = []
    for position, name in enumerate(spec.primary.packages):
        if not name.startswith("gs://"):
            if not os.path.isfile(path := Path(name).expanduser().absolute()):
                raise UserError(f"there is no package file {name}. Run this where you would run gcloud")
            found.append(path)
            continue
        base = PurePosixPath(name).name
        try:
            data = cloud.get(name)
        except (FileNotFoundError, ValueError):
            nearby = next((path.absolute() for path in (Path(base), Path("dist", base)) if path.is_file()), None)
            rebuilt = spec.package_path and spec.service == "vertex" and None not in found
            if rebuilt and not base.endswith(".whl") and not base.startswith("mlshim-"):
                nearby = None
            elif nearby is None:
                folder = name.removeprefix("gs://").rpartition("/")[0]
                raise UserError(
                    f"a rehearsal cannot download {name}. Put {base} in this folder or in dist/, serve it with "
                    f"--bucket {folder}=DIR, or have it built with --package-path"
                ) from None
            found.append(nearby)
        else:
            copy = scratch / f"package-{position}" / base
            copy.parent.mkdir()
            copy.write_bytes(data)
            found.append(copy)
    return [*found, None] if spec.package_path and None not in found else found
