"""The signals that the parent receives on the trainer's behalf, and its own death by one."""

from __future__ import annotations

import faulthandler
import os
import queue
import signal
import sys
import threading

_FORWARDED = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGABRT", "SIGWINCH")
_FROM_KEYBOARD = ("SIGINT", "SIGQUIT")
_SI_KERNEL = 0x80


def _numbers(names: tuple[str, ...]) -> set[int]:
    return {getattr(signal, name) for name in names if hasattr(signal, name)}


class Signals:
    """Catches signals from the moment it is made, so that none is lost while the trainer starts."""

    def __init__(self) -> None:
        # An ignored signal, as under nohup, stays ignored, and the trainer inherits that.
        self._wanted = {number for number in _numbers(_FORWARDED) if signal.getsignal(number) != signal.SIG_IGN}
        self._children = _numbers(("SIGCHLD",))
        self._queue: queue.SimpleQueue[tuple[int, bool]] = queue.SimpleQueue()
        # The kernel drops a signal sent to PID 1 unless it has a handler. A handler can only guess who sent it.
        for number in self._wanted | self._children:
            signal.signal(number, lambda number, _: self._queue.put((number, os.isatty(0))))

    def hold(self) -> None:
        """Leave signals to `wait`. Call it after starting the trainer and before any thread: both inherit the mask."""
        if hasattr(signal, "sigwaitinfo"):
            # Ignored ones too, since the trainer may set a handler of its own. Linux keeps them while they are blocked.
            held = _numbers(_FORWARDED) | self._children
            signal.pthread_sigmask(signal.SIG_BLOCK, held)
            threading.Thread(target=self._listen, args=(held,), daemon=True).start()

    def release(self, number: int) -> None:
        """Let a signal end this process from now on. One that came earlier was meant for the trainer."""
        if number in self._wanted:
            if hasattr(signal, "pthread_sigmask"):
                signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
            signal.signal(number, signal.SIG_DFL)

    def wait(self, seconds: float) -> int | None:
        """A signal that the trainer has not had. Returns early, with None, when a child ends."""
        try:
            number, typed = self._queue.get(timeout=seconds)
        except queue.Empty:
            return None
        # A terminal sends Ctrl-C to the trainer too, and a second one would interrupt its clean-up.
        return None if number in self._children or (typed and number in _numbers(_FROM_KEYBOARD)) else number

    def _listen(self, held: set[int]) -> None:
        # Not `sigtimedwait`, which returns rubbish if its process was suspended until after the timeout.
        while True:
            info = signal.sigwaitinfo(held)
            self._queue.put((info.si_signo, info.si_code == _SI_KERNEL))


def exit_as(status: int) -> int:
    """End by the signal that `status` names, if it names one. Returns the status to exit with where that can't be."""
    if status >= 0 or sys.platform == "win32":
        return status
    if os.getpid() != 1:  # PID 1 is immune to its own signals.
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Ours would overwrite the trainer's.
        faulthandler.disable()
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
        signal.raise_signal(-status)
    return 128 - status
