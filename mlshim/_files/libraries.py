"""Library calls that need no more than a staged file, or another spelling of the path."""

from __future__ import annotations

import errno
import functools
import os
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from mlshim._core import lexical
from mlshim._core.urls import AnyPath
from mlshim._files import os_calls
from mlshim._files.opening import local_copy
from mlshim._files.staging import staged
from mlshim._storage import errors

Call = Callable[..., Any]
"""The library's function with its other arguments filled in. It takes the path to use."""


def read_staged(call: Call, path: AnyPath) -> Any:
    copy = local_copy(path)
    return call(copy.path)


def write_staged(call: Call, path: AnyPath) -> Any:
    """If the call fails half way, the old object stays."""
    with staged(path, "w") as local:
        return call(local)


def update_staged(call: Call, path: AnyPath) -> Any:
    with staged(path, "a") as local:
        return call(local)


def read_if_there(call: Call, path: AnyPath) -> Any:
    """For OpenCV, which answers a missing file with None or False. A refusal still raises."""
    try:
        return read_staged(call, path)
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return call(os.path.join(os.devnull, os.path.basename(os.fsdecode(path))))


def refuse(call: Call, path: AnyPath) -> NoReturn:
    why = "This class writes from native code, with no sign of when it is done"
    fix = "give it the path from `with mlshim.staged(path, 'w') as local`, and release it inside the block"
    raise errors.error(errno.ENOTSUP, f"{why}: {fix}", os.fsdecode(path))


def np_open_text(
    path: AnyPath, mode: str = "r", destpath: object = None, encoding: str | None = None, newline: str | None = None
) -> Any:
    """How `loadtxt` and `genfromtxt` open a path. NumPy's own way would ask urllib for anything with a scheme."""
    openers = sys.modules["numpy.lib._datasource"]._file_openers
    suffix = os.path.splitext(os.fsdecode(path))[1]
    opener = openers[suffix] if suffix in openers.keys() else open
    return opener(path, mode=mode, encoding=encoding, newline=newline)


def as_plain_path(call: Call, path: AnyPath) -> Any:
    """With one slash, pandas sees no URL and calls `open`. gcsfs would answer mode "a" by replacing the object."""
    return call(lexical.PREFIX + lexical.spelled_out(os.fsdecode(path)).removeprefix("gs://"))


def needs_no_folder(path: AnyPath) -> None:
    """pandas' check that a file's folder exists."""


_TENSORFLOW_ERRORS = {
    errno.ENOENT: "NotFoundError",
    errno.ENOTDIR: "NotFoundError",
    errno.EACCES: "PermissionDeniedError",
    errno.EPERM: "PermissionDeniedError",
    errno.EEXIST: "AlreadyExistsError",
    errno.EISDIR: "FailedPreconditionError",
    errno.ETIMEDOUT: "DeadlineExceededError",
}


def also_tensorflows(exc: OSError) -> OSError:
    """An error that a trainer catches whether it was written for a disk, or for Keras on gfile."""
    errors = getattr(sys.modules.get("tensorflow"), "errors", None)
    if errors is None:
        return exc
    theirs = getattr(errors, _TENSORFLOW_ERRORS.get(exc.errno or 0, "UnknownError"))
    both = _error_class(exc.errno, theirs)(exc.errno, exc.strerror, exc.filename)
    vars(both).update(vars(theirs(None, None, str(exc))))
    return both


@functools.cache
def _error_class(code: int | None, theirs: type) -> type[OSError]:
    ours = type(OSError(code, ""))

    def plain(self: OSError) -> tuple[Any, ...]:
        return ours, (self.errno, self.strerror, self.filename)

    return type(ours.__name__, (ours, theirs), {"__module__": ours.__module__, "__reduce__": plain})


def keras_open(path: AnyPath, mode: str = "r") -> Any:
    return open(path, mode)


def keras_join(path: str, *paths: str) -> str:
    return os.path.join(path, *paths)


def keras_getmtime(path: AnyPath) -> float:
    return os_calls.stat(path).st_mtime


def keras_makedirs(path: AnyPath) -> None:
    os_calls.makedirs(path, exist_ok=True)  # As in gfile, on which Keras counts for a remote path.


def save_h5_model(original: Callable[..., Any], model: Any, filepath: Any, *args: Any, **options: Any) -> Any:
    """Keras closes the file in a `finally` clause, which would put half a model over a whole one."""
    overwrite = args[0] if args else options.get("overwrite", True)
    stage = write_staged if overwrite or not os_calls.exists(filepath) else update_staged
    return stage(lambda local: original(model, local, *args, **options), filepath)


def save_image(original: Callable[..., Any], image: Any, fp: Any, *args: Any, **options: Any) -> Any:
    """So does Pillow."""
    stage = update_staged if options.get("append") else write_staged
    return stage(lambda local: original(image, local, *args, **options), fp)
