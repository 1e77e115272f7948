"""The private temporary folder (0700) that holds journals and spools until they are delivered."""

from __future__ import annotations

import contextlib
import os
import sys

TYPE_CHECKING = False  # The parent of `mlshim run` needs only SHARED before it starts the trainer.
if TYPE_CHECKING:
    from mlshim._core import lifecycle

# Set by the supervising parent, which delivers what a dead trainer left there and then removes the folder.
SHARED = "_MLSHIM_SCRATCH"

_made: tuple[int, str] | None = None


def has_parent() -> bool:
    """Whether this is `mlshim run` or a process beneath it, whose folder is delivered however the process ends."""
    return os.path.isdir(os.environ.get(SHARED, ""))


def folder() -> str:
    """The folder, made if need be. Whoever puts a file in it removes that file."""
    global _made
    shared = os.environ.get(SHARED)
    if shared and os.path.isdir(shared):
        return shared
    if _made is None or not os.path.isdir(_made[1]):
        from mlshim._core import lifecycle

        _made = (os.getpid(), _make())
        lifecycle.on_ending(lifecycle.Phase.CLEANUP, tidy)
    return _made[1]


def _make() -> str:
    # install() gets here for the log journal, and importing tempfile would take a quarter of its time.
    if "tempfile" not in sys.modules and not {"TEMP", "TMP"} & os.environ.keys():
        path = os.path.abspath(f"{os.environ.get('TMPDIR') or '/tmp'}/mlshim-{os.urandom(6).hex()}")
        with contextlib.suppress(OSError):
            os.mkdir(path, 0o700)
            return path
    import tempfile

    return tempfile.mkdtemp(prefix="mlshim-")


def tidy(_: lifecycle.Ending | None = None) -> None:
    """Remove the folder if this process made it and nothing undelivered is left in it."""
    if _made is not None and _made[0] == os.getpid():
        with contextlib.suppress(OSError):
            os.rmdir(_made[1])
