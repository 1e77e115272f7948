"""A trainer's folder and mlshim itself as one archive, and the container command that starts it on any Python image."""

from __future__ import annotations

import gzip
import hashlib
import io
import os
import re
import tarfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

import mlshim
from mlshim._core.errors import UserError
from mlshim._jobspec.folder import Folder

_ONLY_FOR_SUBMITTING = ("pathspec", "tomli")
_MODIFIED = 946684800  # One time for all, so that the same files give the same archive. A wheel needs one after 1980.
# All that the job's spec holds of our code. It must suit any image, and hold nothing that the service would expand.
_LOADER = """\
import hashlib, io, runpy, subprocess, sys, tarfile, tempfile
url, root = sys.argv.pop(1), tempfile.mkdtemp(prefix="mlshim-job-")
if subprocess.call([sys.executable, "-c", "import google.cloud.storage"], stderr=subprocess.DEVNULL):
    pip = [sys.executable, "-m", "pip", "install", "-q", "--disable-pip-version-check", "--target", root + "/fetch"]
    subprocess.check_call(pip + ["google-cloud-storage"], stderr=subprocess.STDOUT)
    sys.path.insert(0, root + "/fetch")
from google.cloud import storage
bucket, name = url[5:].split("/", 1)
data = storage.Client(project="none").bucket(bucket).blob(name).download_as_bytes()
if not name.endswith(hashlib.sha256(data).hexdigest() + ".tar.gz"):
    sys.exit("mlshim: the job could not start: " + url + " has changed\\nFix: Delete it, and submit again.")
tarfile.open(fileobj=io.BytesIO(data)).extractall(root, **{"filter": "tar"} if hasattr(tarfile, "tar_filter") else {})
del data
runpy.run_path(root + "/site/mlshim/_jobspec/container.py", run_name="__main__")
"""


@dataclass(frozen=True)
class Bundle:
    url: str
    """Named by its contents, so that a later submission cannot change a job that is still waiting."""
    data: bytes


def pack(folder: Folder, job_dir: str) -> Bundle:
    archive = io.BytesIO()
    with gzip.GzipFile(fileobj=archive, mode="wb", compresslevel=6, mtime=0) as zipped:
        with tarfile.open(fileobj=zipped, mode="w") as tar:
            for entry, data in _members(folder):
                entry.size, entry.mtime = len(data), _MODIFIED
                tar.addfile(entry, io.BytesIO(data))
    data = archive.getvalue()
    return Bundle(f"{job_dir}/mlshim/code/{hashlib.sha256(data).hexdigest()}.tar.gz", data)


def _members(folder: Folder) -> Iterator[tuple[tarfile.TarInfo, bytes]]:
    for path in folder.files:
        file, entry = folder.root / path, tarfile.TarInfo(f"code/{path}")
        if file.is_symlink():
            entry.type, entry.linkname = tarfile.SYMTYPE, os.path.relpath(os.path.realpath(file), file.parent)
            yield entry, b""
            continue
        try:
            entry.mode = 0o755 if file.stat().st_mode & 0o100 else 0o644
            yield entry, file.read_bytes()
        except OSError as error:
            raise UserError(f"cannot read {file}: {error.strerror}", "name it in .gcloudignore") from None
    package = Path(mlshim.__file__).parent
    for file in sorted(package.rglob("*")):
        if file.is_file() and "__pycache__" not in file.relative_to(package).parts:
            yield tarfile.TarInfo(f"site/{file.relative_to(package.parent).as_posix()}"), file.read_bytes()
    headers = ["Metadata-Version: 2.1", "Name: mlshim", f"Version: {mlshim.__version__}"]
    headers += [f"Requires-Dist: {each}" for each in own_requirements()]
    yield tarfile.TarInfo(f"site/mlshim-{mlshim.__version__}.dist-info/METADATA"), "\n".join([*headers, ""]).encode()


def own_requirements() -> list[Requirement]:
    """What mlshim needs inside a job."""
    try:
        declared = [Requirement(text) for text in metadata.requires("mlshim") or ()]
    except metadata.PackageNotFoundError:
        raise UserError(
            "mlshim runs from a bare checkout", "install it with `pip install .` before you submit"
        ) from None
    return [each for each in declared if "extra" not in str(each.marker) and each.name not in _ONLY_FOR_SUBMITTING]


def command(
    bundle: Bundle,
    entry: Sequence[str],
    args: Sequence[str],
    *,
    pip_words: Sequence[str],
    secrets: Mapping[str, str],
    torchrun: int | None,
) -> tuple[str, ...]:
    """The words before `args`, as `container.py` reads them."""
    options = [f"--pip={word}" for word in pip_words]
    options += [f"--fetch={variable},{version}" for variable, version in secrets.items()]
    options += [f"--torchrun={torchrun}"] if torchrun else []
    # Kubernetes expands `$(NAME)` and `$$` in a container's words. Whether Vertex AI lets it is not documented, so
    # escaping could be as wrong as not. Such a word also travels in a form that nothing changes.
    words = [*entry, *args]
    options += [f"--word={at},{word.encode().hex()}" for at, word in enumerate(words) if re.search(r"\$[$(]", word)]
    return ("python3", "-c", _LOADER, bundle.url, *options, "--", *entry)


def literal(value: str) -> str:
    """A variable's value, escaped as the service documents it."""
    return re.sub(r"\$(?=[$(])", "$$", value)
