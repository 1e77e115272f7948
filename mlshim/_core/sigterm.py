"""The one listener for SIGTERM, which hears it even while the main thread is inside native code.

A Python signal handler runs only when the main thread returns to Python, which a blocked `Session.run` never does.
But the C half of any such handler at once writes the signal's number to the process's wake-up descriptor, and a
thread can wait for that. There is only one descriptor, so all that mlshim does on SIGTERM goes through here.
"""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import threading
from collections.abc import Callable

from mlshim._core import threads

_MARK = b"\0"  # No signal has this number.

_listener: _Listener | None = None


def listen(respond: Callable[[], None], *, first: bool = False) -> bool:
    """Call `respond` in a thread at each SIGTERM for which Python has a handler. Call this in the main thread.

    A response may end the process. An event loop hears of the signal once all have returned, or by `pass_on`.
    A forked child starts with none. False where no thread can start.
    """
    global _listener
    if _listener is None:
        listener = _Listener()
        if not threads.start_thread(listener.run, "sigterm", threads.Role.DISPATCH):
            listener.undo()
            return False
        _listener = listener
    _listener.responses.insert(0 if first else len(_listener.responses), respond)
    return True


def stop_listening(respond: Callable[[], None]) -> None:
    global _listener
    if (listener := _listener) is not None and respond in listener.responses:
        listener.responses.remove(respond)
        if not listener.responses and threading.current_thread() is threading.main_thread():
            _listener = None
            listener.undo(hand_back=True)


def catch_up() -> None:
    """Wait a moment for the responses to a SIGTERM that has come already."""
    if (listener := _listener) is not None:
        listener.caught_up.clear()
        with contextlib.suppress(OSError):
            listener.writer.send(_MARK)
            listener.caught_up.wait(1.0)


def only_wake(*_: object) -> None:
    """A handler for where there is none: having one at all is what makes Python report the signal."""


def wake() -> None:
    """For a handler to call, in case native code has displaced the wake-up descriptor."""
    if _listener is not None:
        _listener.writer.send(bytes([signal.SIGTERM]))


def pass_on() -> None:
    if _listener is not None:
        _listener.pass_on(bytes([signal.SIGTERM]))


def end_by_signal() -> None:
    """End the process as SIGTERM does without a handler, from any thread."""
    try:
        if os.name == "posix":
            import ctypes

            ctypes.CDLL(None).signal(signal.SIGTERM, None)  # SIG_DFL. Python lets only the main thread do this.
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
            signal.raise_signal(signal.SIGTERM)
    finally:
        os._exit(128 + signal.SIGTERM)  # PID 1 is immune to its own signals.


class _Listener:
    def __init__(self) -> None:
        self.responses: list[Callable[[], None]] = []
        self.caught_up = threading.Event()
        self._reader, self.writer = socket.socketpair()
        self._reader.settimeout(None)
        self.writer.setblocking(False)
        self._set_wakeup_fd = signal.set_wakeup_fd
        self._previous_fd = self._claim()
        signal.set_wakeup_fd = self._share

    def _claim(self) -> int:
        return self._set_wakeup_fd(self.writer.fileno(), warn_on_full_buffer=False)

    def _share(self, fd: int, /, *, warn_on_full_buffer: bool = True) -> int:
        """An event loop that took both the descriptor and SIGTERM from us would keep us from ever hearing of it."""
        displaced = self._set_wakeup_fd(fd, warn_on_full_buffer=warn_on_full_buffer)  # Python's own checks.
        if self is not _listener:
            return displaced
        self._claim()
        previous, self._previous_fd = self._previous_fd, fd
        return previous

    def run(self) -> None:
        while numbers := self._receive():
            if signal.SIGTERM in numbers:
                for respond in self.responses.copy():
                    respond()
            self.pass_on(numbers.replace(_MARK, b""))
            if _MARK in numbers:
                self.caught_up.set()

    def _receive(self) -> bytes:
        """Empty once the socket is closed, or the interpreter is shutting down."""
        try:
            return self._reader.recv(64)
        except OSError:
            return b""

    def pass_on(self, numbers: bytes) -> None:
        """To an event loop, which learns of its signals by the descriptor that ours displaced."""
        if numbers and self._previous_fd >= 0:
            with contextlib.suppress(OSError):
                os.write(self._previous_fd, numbers)

    def undo(self, *, hand_back: bool = False) -> None:
        if signal.getsignal(signal.SIGTERM) is only_wake:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if signal.set_wakeup_fd == self._share:
            signal.set_wakeup_fd = self._set_wakeup_fd
        if (current := self._set_wakeup_fd(-1)) != self.writer.fileno():
            self._set_wakeup_fd(current)
        elif hand_back:
            with contextlib.suppress(OSError, ValueError):
                self._set_wakeup_fd(self._previous_fd)
        self._reader.close()
        self.writer.close()


# A worker that is terminated in the instant after its fork would write to the socket that it shares with the trainer,
# and so preempt the trainer. SIGTERM is therefore held back until the worker has let go of it.
_forking = threading.local()
_child_steps: list[Callable[[], None]] = []


def in_forked_child(step: Callable[[], None]) -> None:
    """Call `step` in each forked child before a SIGTERM can reach it: the place to take a handler away."""
    _child_steps.append(step)


def _before_fork() -> None:
    _forking.held = _listener is not None and signal.SIGTERM not in signal.pthread_sigmask(
        signal.SIG_BLOCK, [signal.SIGTERM]
    )


def _after_fork() -> None:
    if getattr(_forking, "held", False):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])


def _after_fork_in_child() -> None:
    global _listener
    for step in _child_steps:
        step()
    if _listener is not None:
        _listener.undo()
        _listener = None
    _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child)
