"""Makes the trainer's TensorFlow forget what it knows of buckets, once mlshim has changed one.

TensorFlow trusts an object's size for five seconds, so it would read a longer one cut short, in its native ops too.
The variable that switches this off counts only before the import, and Python has no call to clear it. Its C++ has.
"""

from __future__ import annotations

import functools
import glob
import os
import sys
from collections.abc import Callable

from mlshim._core.threads import Background

_SYMBOLS = [
    (f"_ZN{space}3Env7DefaultEv", f"_ZN{space}3Env21FlushFileSystemCachesEv") for space in ("3tsl", "10tensorflow")
]
_SECONDS = 5.0  # By then the cache has expired.

_overdue: Background[object] | None = None


def clear() -> None:
    global _overdue
    folder = getattr(sys.modules.get("tensorflow"), "__file__", None)
    flush = folder and _find_flush(os.path.dirname(folder))
    # TensorFlow holds the cache's lock while it waits for the service, and in a forked child may hold it for good.
    if flush and (_overdue is None or _overdue.wait(0)):
        task = Background(flush, "gfile")
        _overdue = None if task.wait(_SECONDS) else task


@functools.cache
def _find_flush(folder: str) -> Callable[[], object] | None:
    import ctypes

    class Memory(ctypes.Structure):
        _fields_ = [("bytes", ctypes.c_char * 64)]

    for path in glob.glob(os.path.join(glob.escape(folder), "libtensorflow_framework*.2*"))[:1]:
        library = ctypes.CDLL(path)
        for default, flush in _SYMBOLS:
            if hasattr(library, default) and hasattr(library, flush):
                env = ctypes.CFUNCTYPE(ctypes.c_void_p)((default, library))()
                if os.uname().machine != "x86_64":  # Room for a result has a register of its own.
                    return functools.partial(ctypes.CFUNCTYPE(Memory, ctypes.c_void_p)((flush, library)), env)
                # The first argument is room for the result in some builds, and `this` in others. A copy suits both.
                call = ctypes.CFUNCTYPE(None, ctypes.POINTER(Memory), ctypes.c_void_p)((flush, library))
                return lambda: call(Memory.from_buffer_copy(Memory.from_address(env)), env)
    return None
