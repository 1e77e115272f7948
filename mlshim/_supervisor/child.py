"""The first code in the process that `mlshim run` starts: prepares it, then runs the trainer as Python would."""

from __future__ import annotations

import atexit
import builtins
import contextlib
import faulthandler
import os
import runpy
import signal
import sys
import types
from importlib.machinery import SourceFileLoader, SourcelessFileLoader

import mlshim
from mlshim._core import notices, parent_link
from mlshim._watch import arm

_PR_SET_PDEATHSIG = 1


def main() -> None:
    """The command line is `-m MODULE ARGS` or `SCRIPT ARGS`."""
    module = sys.argv[2] if sys.argv[1] == "-m" else None
    sys.argv[:] = ["-m", *sys.argv[3:]] if module else sys.argv[1:]
    adds_folder = "" in sys.path  # Not under -P or -I.
    if adds_folder:
        sys.path.remove("")
    _prepare()
    trainer = types.ModuleType("__main__")
    vars(trainer).update(__builtins__=builtins, __annotations__={})
    sys.modules["__main__"] = trainer
    path = os.path.abspath(sys.argv[0])
    if module:
        sys.path[:0] = [os.getcwd()] * adds_folder
        runpy._run_module_as_main(module)  # type: ignore[attr-defined]  # What `python -m` itself calls.
    elif _holds_main(path):
        sys.path.insert(0, path)
        runpy._run_module_as_main("__main__", alter_argv=False)  # type: ignore[attr-defined]
    else:
        sys.path[:0] = [os.path.dirname(os.path.realpath(path))] * adds_folder
        loader = (SourcelessFileLoader if path.endswith(".pyc") else SourceFileLoader)("__main__", path)
        vars(trainer).update(__file__=path, __cached__=None, __loader__=loader)
        # Not the loader's `get_code` for source, which would leave a __pycache__ beside the script.
        code = loader.get_code("__main__") if path.endswith(".pyc") else _compile(loader.get_data(path), path)
        exec(code, vars(trainer))  # type: ignore[arg-type]


def _compile(source: bytes, path: str) -> types.CodeType:
    return compile(source, path, "exec", dont_inherit=True)


def _holds_main(path: str) -> bool:
    """A folder or a zip file, which Python runs by its __main__.py."""
    for hook in sys.path_hooks:
        with contextlib.suppress(ImportError):
            hook(path)
            return True
    return False


def _prepare() -> None:
    try:
        if parent := parent_link.to_parent():
            _serve(parent)
        arm.arm()  # On a laptop too: reports are what `mlshim run` is for.
        mlshim.install()
    except Exception as exc:
        notices.warn(f"the trainer runs without mlshim.install(), which failed: {type(exc).__name__}: {exc}")


def _say_goodbye() -> None:
    """Lets the parent tell `sys.exit` from `os._exit`. A forked child has no link, so it says nothing."""
    if parent := parent_link.to_parent():
        parent.share_secrets()
        parent.tell("goodbye")


def _serve(parent: parent_link.ParentLink) -> None:
    atexit.register(_say_goodbye)
    if hasattr(faulthandler, "register"):
        # SIGURG is ignored by default, so it cannot kill a process that has lost this handler.
        faulthandler.register(signal.SIGURG, os.open(parent.dump, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600))
    if sys.platform == "linux":
        with contextlib.suppress(ImportError):
            import ctypes

            # SIGKILL cannot be forwarded, and whoever sends it to the parent means the trainer.
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
