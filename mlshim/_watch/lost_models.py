"""At a job's good end, finds the models that exist only on its local disk, and copies them to the job dir.

Much can carry a file away unseen: gsutil, a storage client, the /gcs mount, a model hub. All of them must read it
first, and the disk notes that. So a model is not taken for lost if it was read by a trainer that has such a means, or
if one is new in a folder that the job names.
"""

from __future__ import annotations

import contextlib
import errno
import itertools
import os
import re
import shutil
import sys
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from mlshim._core import identity, memory, model_files, proc, settings
from mlshim._core.urls import is_remote, parse
from mlshim._reports.report import Report
from mlshim._watch import silent

MOST_BYTES = 5 * 2**30
_MOST_FILES = 200
_SEARCH_SECONDS = 2.0
_LIST_SECONDS = 10.0
_MOST_FOLDERS = 8
_MOST_LISTED = 5000

_SYSTEM = {f"/{name}" for name in "bin boot dev etc gcs lib lib32 lib64 proc run sbin sys usr var".split()}
_NOT_THE_TRAINERS = re.compile(r"^\.|cache|download|^mlshim-|^gs:$|-packages$|^node_modules$|^models--", re.IGNORECASE)
_NEEDED_BESIDE = re.compile(r"(?:config|\.index|tokens_map)\.json$|\.index$|^(?:tokenizer|vocab|merges)")
_SHARED_DISKS = ("nfs", "fuse", "lustre", "cifs")
_BUCKET_PATH = re.compile(r"(?:gs://|(?<![\w/.])/gcs/)[\w.-]+(?:/[\w./=:-]*)?")
_SHELL_UPLOAD = re.compile(r"\b(?:gsutil|gcloud) .*\b(?:cp|rsync|mv) |\b(?:cp|rsync|mv) .*(?:/gcs/|AIP_)")
_UPLOADS = re.compile(
    r"google\.cloud|/gcs\b|gfile|gsutil|gcloud|upload|push_to_hub|shutil|subprocess|os\.system", re.IGNORECASE
)
_UPLOADERS = ("boto3", "clearml", "comet_ml", "gcsfs", "google.cloud.aiplatform", "mlflow", "neptune", "s3fs", "wandb")
_SAVES = re.compile(
    r"torch\.save|(?:model|net)\w*\.save\b|\bsave_(?:file|pretrained|model|weights)|(?:joblib|pickle)\.dump|Trainer\b"
    r"|ModelCheckpoint"
)


class _File(NamedTuple):
    path: str
    size: int
    written_ns: int
    read_ns: int
    """When it was first read after that, or else an earlier time."""


def rescue(since: float, first_directory: str, read_urls: list[str]) -> Report | None:
    """`read_urls` are models that the trainer read from a bucket, and may have kept a local copy of."""
    roots = _roots(first_directory)
    new = _new_files(roots, int(since * 1e9))
    models = [file for file in new if model_files.is_model(file.path)]
    if not models or _on_shared_disk(models) or _a_script_goes_on():
        return None
    source = _own_source()
    if _may_be_uploaded(models, source):
        return None
    saved = sorted(_without_downloads(models), key=lambda file: -file.written_ns)
    if not saved and _SAVES.search(source):  # It has loaded its best model again, to test it.
        saved = [max(models, key=lambda file: file.written_ns)]
    saved = _without_copies(saved, read_urls)
    if not saved or any(_has_new_model(folder, since) for folder in _named_folders(source)):
        return None
    folders = {os.path.dirname(file.path) for file in saved}
    beside = [file for file in new if file not in models and os.path.dirname(file.path) in folders]
    return silent.nothing_stored([file.path for file in saved], *_copy([*beside, *saved]))


def _roots(first_directory: str) -> list[str]:
    """A job's own container is searched whole. Anywhere else, a new file may be somebody else's."""
    variables = {each.partition("=")[0] for each in proc.read("/proc/1/environ").split("\0")}
    values = (word.rpartition("=")[2] for word in identity.arguments())
    named = [path if os.path.isdir(path) else os.path.dirname(path) or "." for path in values if os.path.exists(path)]
    whole = [] if variables.isdisjoint(settings.JOB_VARIABLES) else ["/tmp", os.path.expanduser("~"), "/"]
    roots = map(os.path.abspath, [first_directory, os.getcwd(), *named, *whole])
    return [root for root in dict.fromkeys(roots) if not f"{root}/".startswith("/gcs/")]


def _new_files(roots: list[str], since_ns: int) -> list[_File]:
    """Nearest first, since a data set may be too large to get through in the time."""
    deadline = time.monotonic() + _SEARCH_SECONDS
    folders, seen, found = list(roots), set(roots), list[_File]()
    for folder in folders:
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            device = os.stat(folder).st_dev
            for entry in entries:
                if time.monotonic() > deadline:
                    return found
                if entry.is_dir(follow_symlinks=False):
                    skipped = entry.path in seen or entry.path in _SYSTEM or _NOT_THE_TRAINERS.search(entry.name)
                    if not skipped and entry.stat().st_dev == device:
                        folders.append(entry.path)
                elif model_files.is_model(entry.name) or _NEEDED_BESIDE.search(entry.name):
                    about = entry.stat(follow_symlinks=False)
                    if entry.is_file(follow_symlinks=False) and about.st_size and about.st_mtime_ns >= since_ns:
                        found.append(_File(entry.path, about.st_size, about.st_mtime_ns, about.st_atime_ns))
    return found


def _on_shared_disk(files: list[_File]) -> bool:
    mounts = (line.split() for line in proc.read("/proc/self/mounts").splitlines())
    shared = tuple(f"{point}/" for _, point, kind, *_ in mounts if kind.startswith(_SHARED_DISKS))
    return any(os.path.realpath(file.path).startswith(shared) for file in files)


def _text_of(path: str) -> str:
    with contextlib.suppress(OSError, ValueError):
        if os.path.isfile(path):
            with open(path, encoding="utf-8", errors="replace") as file:
                return file.read(2**20)
    return ""


def _a_script_goes_on() -> bool:
    """As in `python train.py && gsutil cp model.pt ...`."""
    pid: int | None = os.getppid()
    while pid:
        if proc.read(f"/proc/{pid}/comm").strip().endswith("sh"):
            words = proc.read(f"/proc/{pid}/cmdline").split("\0")[1:]
            scripts = [_text_of(os.path.join(f"/proc/{pid}/cwd", word)) for word in words[:2]]
            if _SHELL_UPLOAD.search("\n".join(words + scripts)):
                return True
        pid = proc.status_number(f"/proc/{pid}", "PPid")
    return False


def _own_source() -> str:
    """The text of the trainer's loaded modules: those in the folder of its main one, and not of pip's."""
    files = [vars(module).get("__file__") for module in list(sys.modules.values()) if type(module) is type(sys)]
    main = getattr(sys.modules.get("__main__"), "__file__", None) or sys.argv[0]
    folder = os.path.dirname(os.path.abspath(main)).rstrip("/") + "/"
    own = (file for file in files if isinstance(file, str) and file.startswith(folder) and file.endswith(".py"))
    own = (file for file in own if not re.search(r"-packages/|lib/python|(?:^|/)mlshim/", file[len(folder) :]))
    return "\n".join(map(_text_of, [main, *itertools.islice(own, 100)]))


def _may_be_uploaded(files: list[_File], source: str) -> bool:
    if not _UPLOADS.search(source) and sys.modules.keys().isdisjoint(_UPLOADERS):
        return False
    # The disk's clock is coarse, so for a small file "just read" and "just made" can look alike.
    last_written = max(file.written_ns for file in files)
    return any(file.read_ns >= last_written or os.statvfs(file.path).f_flag & os.ST_NOATIME for file in files)


def _without_downloads(files: list[_File]) -> list[_File]:
    """A file that has been read was an input, and so was whatever had come to its folder by then."""
    inputs_until: dict[str, int] = {}
    for file in files:
        if file.read_ns > file.written_ns:
            folder = os.path.dirname(file.path)
            inputs_until[folder] = min(file.read_ns, inputs_until.get(folder, file.read_ns))
    return [
        file for file in files if file.read_ns <= file.written_ns >= inputs_until.get(os.path.dirname(file.path), 0)
    ]


def _without_copies(files: list[_File], read_urls: list[str]) -> list[_File]:
    objects = {content for content in map(_content_of, read_urls if files else ()) if content}
    sizes = {size for size, _ in objects}
    return [file for file in files if file.size not in sizes or (file.size, _crc(file.path)) not in objects]


def _content_of(url: str) -> tuple[int, int | None] | None:
    from mlshim._storage import retry
    from mlshim._storage.backends import client_store

    with contextlib.suppress(OSError, ValueError), retry.within(1.0):
        entry = client_store().stat(parse(url))
        return entry.size, entry.crc
    return None


def _crc(path: str) -> int:
    from mlshim._storage.store import Source

    with open(path, "rb") as file:
        return Source(file.fileno()).crc()


def _named_folders(source: str) -> list[str]:
    given = [identity.job_dir(), identity.variable("AIP_MODEL_DIR"), identity.variable("AIP_CHECKPOINT_DIR")]
    written = _BUCKET_PATH.findall("\n".join([*identity.arguments(), *_variables(), source]))
    return list(dict.fromkeys(filter(None, [*given, *written])))[:_MOST_FOLDERS]


def _variables() -> Iterator[str]:
    return (value for value in os.environ.values() if _BUCKET_PATH.fullmatch(value))


def _has_new_model(folder: str, since: float) -> bool:
    try:
        found = itertools.islice(_objects(folder) if is_remote(folder) else _files(folder), _MOST_LISTED)
        return any(
            changed_ns >= since * 1e9 and model_files.may_be_model(path) and not identity.is_in_own_dir(path)
            for path, changed_ns in found
        )
    except (OSError, ValueError):
        return False


def _objects(address: str) -> Iterator[tuple[str, int]]:
    """Those whose names begin with it, since it may name a folder, an object, or the start of an f-string."""
    from mlshim._storage import retry
    from mlshim._storage.backends import client_store

    url = parse(address)
    with retry.within(_LIST_SECONDS):
        for entry in client_store().list(parse(url.root).as_folder(), url.name, recursive=True):
            yield f"/{entry.name}", entry.stored_ns


def _files(path: str) -> Iterator[tuple[str, int]]:
    walked = (os.path.join(top, name) for top, _, names in os.walk(path) for name in names)
    for each in [path] if os.path.isfile(path) else walked:
        yield each, os.stat(each).st_ctime_ns


def _copy(files: Iterable[_File]) -> list[str]:
    """Returns notes on what was done."""
    own_dir = identity.own_dir()
    if own_dir is None:
        return ["Nothing was copied, since the job has no job dir."]
    folder = f"{own_dir}/{identity.current().name}{identity.MODELS_SUFFIX}"
    count, size, left_out, notes = 0, 0, 0, []
    for file in files:
        if count == _MOST_FILES or size + file.size > MOST_BYTES:
            left_out += 1
            continue
        try:
            _copy_if_absent(file.path, folder + file.path)
        except (OSError, ValueError) as exc:
            notes.append(f"{file.path} could not be copied: {exc}")
            if getattr(exc, "errno", None) in (errno.ETIMEDOUT, errno.EACCES) or len(notes) == 3:
                break
        else:
            count, size = count + 1, size + file.size
    if left_out:
        notes.append(f"{left_out} did not fit in the {memory.size(MOST_BYTES)} and {_MOST_FILES} files that it copies.")
    return [silent.copied(count, folder), *notes] if count else notes


def _copy_if_absent(path: str, target: str) -> None:
    if is_remote(target):
        from mlshim._storage import transfers
        from mlshim._storage.store import ABSENT

        transfers.copy_file(path, parse(target), over=ABSENT)
    else:
        os.makedirs(os.path.dirname(target), exist_ok=True)
        with open(path, "rb") as source, open(target, "xb") as copy:
            shutil.copyfileobj(source, copy)
