"""What multiprocessing needs, so that its workers' records arrive."""

from __future__ import annotations

import os
import signal
import sys
import threading
from collections.abc import Callable

from mlshim._core import lifecycle
from mlshim._core.threads import start_thread


def _call_and_tidy(call: Callable[[], None]) -> None:
    from mlshim._core import scratch  # A laptop is spared the import of tempfile.

    call()
    scratch.tidy()


def after_children(call: Callable[[], None]) -> bool:
    """At exit, put `call` off until multiprocessing has ended its workers. False where there is none to wait for."""
    util = sys.modules.get("multiprocessing.util")
    if util is None or util.is_exiting() or lifecycle.in_multiprocessing_child():
        return False
    if not sys.modules["multiprocessing.process"].active_children():
        return False

    # Its exit hook is still to come, and runs finalizers of negative priority once every worker is joined.
    util.Finalize(None, _call_and_tidy, (call,), exitpriority=-1000)
    return True


def before_termination(call: Callable[[], None]) -> None:
    """In a Pool worker with no parent to ship its journal, make `call` before SIGTERM ends the process."""
    if not lifecycle.in_multiprocessing_child() or threading.current_thread() is not threading.main_thread():
        return
    is_daemon = sys.modules["multiprocessing.process"].current_process().daemon
    if not is_daemon or signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL:
        return
    reading, writing = os.pipe()
    os.set_blocking(writing, False)

    def wait() -> None:
        # A Python handler would not run while the worker is stuck in native code, and terminate() would hang.
        while os.read(reading, 1)[0] != signal.SIGTERM or signal.getsignal(signal.SIGTERM) is not _leave_to_thread:
            pass
        try:
            _call_and_tidy(call)
        finally:
            os._exit(128 + signal.SIGTERM)

    other = signal.set_wakeup_fd(writing, warn_on_full_buffer=False)
    if other == -1 and start_thread(wait, "terminate"):
        signal.signal(signal.SIGTERM, _leave_to_thread)
    else:
        signal.set_wakeup_fd(other)
        os.close(reading)
        os.close(writing)


def _leave_to_thread(*_: object) -> None:
    """Having a handler at all is what makes Python report the signal on the wake-up descriptor."""


def _reset() -> None:
    if signal.getsignal(signal.SIGTERM) is _leave_to_thread:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.set_wakeup_fd(-1)


lifecycle.after_fork(_reset)
