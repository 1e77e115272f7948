"""Passes a trainer's output on as it comes, and keeps the end of it."""

from __future__ import annotations

import contextlib
import os
import select
import subprocess
import sys
import threading
import time

from mlshim._reports.output import KEPT

# A `cat` that needs no shell tools in the image, and bears with an output that has been made non-blocking.
_RELAY = """
import os, select, signal
signal.pthread_sigmask(signal.SIG_SETMASK, [])
while data := os.read(0, 65536):
    while data:
        select.select([], [1], [])
        try:
            data = data[os.write(1, data):]
        except BlockingIOError:
            pass
"""


class Tee:
    """Stands between a child and this process's stdout and stderr."""

    def __init__(self, muted: str | None) -> None:
        """`muted` is a pipe to make, whose lines are kept like the others, and not passed on."""
        self._tail = bytearray()
        self._unfinished: dict[int, bytes] = {}
        self._lock = threading.Lock()
        self._closing = False
        self._threads: list[threading.Thread] = []
        # One channel where both go to one place, or their lines would change order.
        self._channels = {fd: _channel(fd) for fd in ((1,) if _same_place(1, 2) else (1, 2))}
        self.stdout, self.stderr = self._channels[1][1], self._channels[max(self._channels)][1]
        self._muted: int | None = None
        if muted and hasattr(os, "mkfifo"):
            with contextlib.suppress(OSError):
                os.mkfifo(muted, 0o600)
                self._muted = os.open(muted, os.O_RDWR)  # As a writer too, or it would end whenever the last one left.

    def start(self) -> None:
        """Call this once the child has its ends."""
        for target, (source, childs_end) in self._channels.items():
            os.close(childs_end)
            self._threads.append(threading.Thread(target=self._copy, args=(source, target), daemon=True))
            self._threads[-1].start()
        if self._muted is not None:
            self._threads.append(threading.Thread(target=self._copy, args=(os.dup(self._muted), None), daemon=True))
            self._threads[-1].start()

    def tail(self) -> bytes:
        with self._lock:
            return bytes(self._tail[-KEPT:]) + b"\n".join(self._unfinished.values())

    def resize(self) -> None:
        for target, (source, _) in self._channels.items():
            _copy_size(target, source)

    def close(self, seconds: float | None) -> None:
        """Pass on what the child left. Its orphans may hold the pipes open for ever, so don't wait for the end."""
        self._closing = True
        if self._muted is not None:
            with open(self._muted, "wb", buffering=0) as pipe:
                if select.select([], [pipe], [], 0)[1]:
                    pipe.write(b"\n")  # Wakes its thread.
            self._muted = None
        for thread in self._threads:
            thread.join(seconds if os.name == "posix" else 2.0)

    def _keep(self, stream: int, data: bytes) -> None:
        """By whole lines, or one stream's line could land in the middle of the other's."""
        with self._lock:
            lines, newline, rest = (self._unfinished.get(stream, b"") + data).rpartition(b"\n")
            self._tail += lines + newline
            self._unfinished[stream] = rest[-8192:]  # A progress bar may never end its line.
            if len(self._tail) > 2 * KEPT:
                del self._tail[:-KEPT]

    def _copy(self, source: int, target: int | None) -> None:
        allowance = 2**20  # More than a pipe holds: anything beyond it comes from an orphan that will not stop.
        with contextlib.suppress(OSError):
            while True:
                closing = self._closing
                if os.name == "posix" and (
                    allowance <= 0 or not select.select([source], [], [], 0 if closing else 0.2)[0]
                ):
                    if closing:
                        if target is not None:
                            _relay(source, target)
                        break
                    continue
                if not (data := os.read(source, 65536)):
                    break
                allowance -= len(data) if closing else 0
                self._keep(source, data)
                if target is not None:
                    _write(target, data)
        os.close(source)  # If our reader has gone, the child now finds that out as it would without us.


def _relay(source: int, target: int) -> None:
    """Leave a process to copy for the trainer's orphans, whose next write would otherwise kill them.

    It ends when the last of them does. It has a session of its own, since they may survive a signal to their group.
    """
    relay = subprocess.Popen(
        [sys.executable, "-I", "-S", "-c", _RELAY],
        stdin=source,
        stdout=target,
        stderr=subprocess.DEVNULL,
        cwd=os.sep,
        start_new_session=True,
    )
    relay.returncode = 0  # Nobody is to wait for it, or to be warned that it still runs.


def _write(fd: int, data: bytes) -> None:
    while data:
        try:
            data = data[os.write(fd, data) :]
        except BlockingIOError:
            time.sleep(0.01)  # Whoever shares the descriptor has made it non-blocking.


def _same_place(first: int, second: int) -> bool:
    return os.name == "posix" and os.path.samestat(os.fstat(first), os.fstat(second))


def _channel(target: int) -> tuple[int, int]:
    """A terminal where the output goes to one, so that progress bars and colours behave as they did."""
    if os.name == "posix" and os.isatty(target):
        import tty

        with contextlib.suppress(OSError):
            ours, theirs = os.openpty()
            tty.setraw(theirs)
            _copy_size(target, ours)
            return ours, theirs
    return os.pipe()


def _copy_size(source: int, target: int) -> None:
    if os.isatty(source):
        import fcntl
        import termios

        with contextlib.suppress(OSError):
            fcntl.ioctl(target, termios.TIOCSWINSZ, fcntl.ioctl(source, termios.TIOCGWINSZ, bytes(8)))
