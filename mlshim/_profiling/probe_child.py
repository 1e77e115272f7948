"""Run as a script, with the driver's path and perhaps CUPTI's: makes the calls that a GPU trace starts with.

Each step is announced before it is taken, so that a crash or a hang can be put down to it.
"""

import ctypes
import json
import os
import resource
import sys

_CONCURRENT_KERNEL = 10  # The kind of activity that a timeline is made of.
_IGNORE_CALLBACK = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int, ctypes.c_uint32, ctypes.c_void_p)(
    lambda *_: None
)


class _Stop(Exception):
    pass


def _say(**facts: object) -> None:
    # The libraries may have left half a line on stdout.
    print(f"\nmlshim-probe {json.dumps(facts)}", flush=True)


def _call(library: ctypes.CDLL, name: str, describer: str, *arguments: object) -> None:
    _say(step=name)
    code = getattr(library, name)(*arguments)
    if code != 0:
        text = ctypes.c_char_p()
        if hasattr(library, describer):
            getattr(library, describer)(code, ctypes.byref(text))
        _say(code=code, error=(text.value or b"").decode(errors="replace"))
        raise _Stop


def _count_gpus(path: str) -> int:
    _say(step="dlopen")
    driver, count = ctypes.CDLL(path), ctypes.c_int()
    _call(driver, "cuInit", "cuGetErrorName", 0)
    _call(driver, "cuDeviceGetCount", "cuGetErrorName", ctypes.byref(count))
    _say(gpus=count.value)
    return count.value


def _subscribe(path: str) -> None:
    _say(step="dlopen")
    cupti, subscriber = ctypes.CDLL(path), ctypes.c_void_p()
    # cuptiGetVersion would prove nothing: it succeeds on a machine with no driver at all.
    _call(cupti, "cuptiSubscribe", "cuptiGetResultString", ctypes.byref(subscriber), _IGNORE_CALLBACK, None)
    if hasattr(cupti, "cuptiActivityEnable"):
        _call(cupti, "cuptiActivityEnable", "cuptiGetResultString", _CONCURRENT_KERNEL)


def main(driver: str, cupti: str | None = None) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A crash is an answer here, and must leave no core file.
    try:
        if _count_gpus(driver) and cupti:
            _subscribe(cupti)
    except (OSError, AttributeError) as exc:
        _say(error=str(exc))
    except _Stop:
        pass
    _say(finished=True)
    os._exit(0)  # The libraries' exit handlers can hang, and have nothing to tell us.


if __name__ == "__main__":
    main(*sys.argv[1:])
