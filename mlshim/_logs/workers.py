"""What multiprocessing needs, so that its workers' records arrive."""

from __future__ import annotations

import os
import signal
import sys
import threading
from collections.abc import Callable

from mlshim._core import lifecycle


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
    from mlshim._core import sigterm  # A laptop is spared the import of socket.

    def respond() -> None:
        if signal.getsignal(signal.SIGTERM) is sigterm.only_wake:
            try:
                _call_and_tidy(call)
            finally:
                os._exit(128 + signal.SIGTERM)

    # In a handler, this would not run while the worker is stuck in native code, and terminate() would hang.
    if sigterm.listen(respond):
        signal.signal(signal.SIGTERM, sigterm.only_wake)
