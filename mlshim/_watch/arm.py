"""Turns the crash reports and the watchdog on and off. `import mlshim` calls this in a job, so it loads little."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable

from mlshim._core import lifecycle, notices
from mlshim._watch import watchdog

_armed_pid = 0
_hook: _ThreadHook | None = None
_stop_monitor: Callable[[], None] | None = None


class _ThreadHook:
    def __init__(self) -> None:
        self.previous: Callable[[threading.ExceptHookArgs], object] = threading.excepthook

    def __call__(self, args: threading.ExceptHookArgs) -> None:
        try:
            self.previous(args)
        finally:
            if self is _hook and is_armed() and args.exc_value and not isinstance(args.exc_value, SystemExit):
                try:
                    from mlshim._watch import crashes

                    crashes.report_thread(args.exc_value, args.thread)
                except Exception as exc:
                    notices.warn(f"could not report a thread's exception: {type(exc).__name__}: {exc}")


def is_armed() -> bool:
    """False in a forked child, whose failures are the trainer's to handle."""
    return _armed_pid == os.getpid()


def arm(*, hangs: bool = True) -> None:
    global _armed_pid, _hook
    if is_armed():
        return
    _armed_pid = os.getpid()
    if _hook is None:
        _hook = threading.excepthook = _ThreadHook()
    # The main thread needs no hook, which a trainer's own `sys.excepthook` could displace.
    lifecycle.on_ending(lifecycle.Phase.REPORT, _report_ending)
    if hangs:
        watchdog.start()


def monitor() -> Callable[[], None] | None:
    """Watch for silent failures too. `import mlshim` alone does not, since that replaces a few functions."""
    global _stop_monitor
    if is_armed():
        from mlshim._watch import monitor

        monitor.start()
        _stop_monitor = monitor.stop
    elif lifecycle.in_multiprocessing_child():
        from mlshim._core import losses

        return losses.watch()
    return _stop_monitor


def disarm() -> None:
    global _armed_pid, _hook
    if not is_armed():
        return
    if _hook is not None and threading.excepthook is _hook:
        threading.excepthook = _hook.previous
    _armed_pid, _hook = 0, None
    watchdog.stop()
    if _stop_monitor is not None:
        _stop_monitor()


def report_now() -> None:
    """Report the exception that is ending this process, if any, without waiting for the steps at exit."""
    if is_armed() and (error := lifecycle.uncaught()) is not None:
        try:
            _report_ending(lifecycle.Ending("error", error))
        except Exception as exc:
            notices.warn(f"could not report the exception: {type(exc).__name__}: {exc}")


def _report_ending(how: lifecycle.Ending) -> None:
    if is_armed() and (how.error is not None or "mlshim._watch.crashes" in sys.modules):
        from mlshim._watch import crashes

        if how.error is not None:
            crashes.report_uncaught(how.error)
        crashes.wait_for_reports()
