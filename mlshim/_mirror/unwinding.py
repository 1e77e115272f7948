"""What the call stack says about why a file is being closed."""

from __future__ import annotations

import opcode
import sys
from collections.abc import Iterator
from types import FrameType

from mlshim._core import lifecycle

_WITH_EXCEPT_START = opcode.opmap.get("WITH_EXCEPT_START")
_POOL_LOOPS = ("multiprocessing.pool", "concurrent.futures.process", "loky.process_executor", "data._utils.worker")


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def means_failure(error: BaseException | None) -> bool:
    """Closing a generator is how a writer built on one ends normally."""
    return error is not None and not isinstance(error, GeneratorExit)


def in_failed_with(handled_at_open: BaseException | None) -> bool:
    """Whether a `with` block is being left by an exception that came after the file was opened.

    `gzip.open`, `ZipFile` and their like answer an exception by calling our plain `close()`, which would publish half
    a checkpoint. A `close()` in an `except` or `finally` clause is the caller's own decision, and does not count.
    """
    error = sys.exc_info()[1]
    if not means_failure(error) or error is handled_at_open:
        return False
    return any(frame.f_code.co_code[frame.f_lasti] == _WITH_EXCEPT_START for frame in _frames())


def in_pool_worker() -> bool:
    """Whether this is a pool's worker. It is killed without notice, and its parent may read as soon as a task ends."""
    if not lifecycle.in_multiprocessing_child():
        return False
    return any(str(frame.f_globals.get("__name__")).endswith(_POOL_LOOPS) for frame in _frames())
