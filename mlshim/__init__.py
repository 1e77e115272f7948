"""Run a laptop trainer on ML Engine, AI Platform or Vertex AI.

The public API is the names below, `mlshim.fs` and `mlshim.testing`. Every other module is internal.
"""

import sys as _sys

from mlshim import settings as _settings

__version__ = "0.1.0"

# Loaded on first use, so that importing mlshim costs milliseconds and pulls in no framework or SDK.
_HOMES = {
    "parse_args": "flags._parse",
    "ArgumentParser": "flags._parse",
    "current_job": "job",
    "Job": "job",
    "Finding": "findings",
    "gfile_open": "storage._files",
    "staged": "storage._staging",
    "read_many": "storage._batch",
    "np_load": "storage._arrays",
    "np_save": "storage._arrays",
    "np_savez": "storage._arrays",
    "np_savez_compressed": "storage._arrays",
    "setup_logging": "logs._setup",
    "StackdriverHandler": "logs._handler",
    "check_logging": "logs._selftest",
    "check_cupti": "profiling._check",
    "run_options": "profiling._trace",
    "profile": "profiling._trace",
    "save_timeline": "profiling._trace",
    "watchdog": "watch._watchdog",
    "heartbeat": "watch._watchdog",
    "on_preemption": "watch._preemption",
    "install": "patches._install",
    "uninstall": "patches._install",
}

# `open` stays out, so that `from mlshim import *` does not shadow the built-in.
__all__ = [
    "ArgumentParser",
    "Finding",
    "Job",
    "StackdriverHandler",
    "check_cupti",
    "check_logging",
    "current_job",
    "fs",
    "gfile_open",
    "heartbeat",
    "install",
    "np_load",
    "np_save",
    "np_savez",
    "np_savez_compressed",
    "on_preemption",
    "parse_args",
    "profile",
    "read_many",
    "run_options",
    "save_timeline",
    "setup_logging",
    "staged",
    "uninstall",
    "watchdog",
]

TYPE_CHECKING = False  # Type checkers honour the name; importing `typing` for it would double our import time.
if TYPE_CHECKING:
    from mlshim import fs
    from mlshim.findings import Finding
    from mlshim.flags._parse import ArgumentParser, parse_args
    from mlshim.job import Job, current_job
    from mlshim.logs._handler import StackdriverHandler
    from mlshim.logs._selftest import check_logging
    from mlshim.logs._setup import setup_logging
    from mlshim.patches._install import install, uninstall
    from mlshim.profiling._check import check_cupti
    from mlshim.profiling._trace import profile, run_options, save_timeline
    from mlshim.storage._arrays import np_load, np_save, np_savez, np_savez_compressed
    from mlshim.storage._batch import read_many
    from mlshim.storage._files import gfile_open
    from mlshim.storage._staging import staged
    from mlshim.watch._preemption import on_preemption
    from mlshim.watch._watchdog import heartbeat, watchdog

    open = gfile_open


def __getattr__(name: str) -> object:
    from importlib import import_module

    if name in ("fs", "testing"):
        return import_module(f"mlshim.{name}")
    target = "gfile_open" if name == "open" else name
    if target not in _HOMES:
        raise AttributeError(f"module 'mlshim' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"mlshim.{_HOMES[target]}"), target)
    return value


def __dir__() -> list[str]:
    return sorted([*__all__, "open", "testing", "__version__"])


def _start() -> None:
    if _settings.disabled():
        return
    import faulthandler

    if not faulthandler.is_enabled() and _sys.__stderr__ is not None:
        try:
            faulthandler.enable(_sys.__stderr__)
        except (OSError, ValueError):
            pass  # stderr is closed, so there is nowhere to print a traceback.
    if _settings.may_be_in_job():
        try:
            from mlshim import lifecycle
            from mlshim.logs import _levels

            _levels.watch()
            if lifecycle.starts_job_checks():
                from mlshim.watch import _arm

                _arm.arm()
        except Exception as exc:  # A job that cannot be watched can still train.
            from mlshim import _notices

            _notices.warn(f"crashes and hangs will not be reported: {type(exc).__name__}: {exc}")


_start()
