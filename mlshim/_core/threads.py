"""Work on daemon threads that still gets done at exit and after a fork.

`concurrent.futures` does neither: its pools refuse work once the interpreter is shutting down, wait for ever in a
forked child, and hold up the exit while a call is stuck.
"""

from __future__ import annotations

import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from enum import Enum, auto
from typing import Generic, TypeVar

from mlshim._core import activity

T = TypeVar("T")
R = TypeVar("R")

_REMEMBER_SECONDS = 60.0  # Not for ever, since the system gives an ID out again.

_ended: deque[tuple[float, int]] = deque(maxlen=256)


class Role(Enum):
    """Whose work a thread does. Only the trainer's counts as progress or as waiting, and shows among the stacks."""

    TRAINER = auto()
    """What the trainer asked for, and waits for."""
    SIDE = auto()
    """mlshim's own. So is that of every thread that such a one starts."""
    DISPATCH = auto()
    """mlshim's own, but the threads that it starts run the trainer's callbacks and transfers."""


class _Thread(threading.Thread):
    def __init__(self, target: Callable[[], object], name: str, role: Role) -> None:
        super().__init__(target=target, name=f"mlshim-{name}", daemon=True)
        starter = threading.current_thread()
        self.role: Role = Role.SIDE if isinstance(starter, _Thread) and starter.role is Role.SIDE else role

    def run(self) -> None:
        activity.enter_own_thread(side_work=self.role is Role.SIDE)
        try:
            super().run()
        finally:
            if is_side_work(self):
                _ended.append((time.monotonic(), self.native_id or 0))


def is_side_work(thread: threading.Thread) -> bool:
    """Whether it works for mlshim, and not for the trainer."""
    return isinstance(thread, _Thread) and thread.role is not Role.TRAINER


def side_work_ids() -> set[int]:
    """The system's IDs of those threads, with the ones that have just ended."""
    running = {thread.native_id or 0 for thread in threading.enumerate() if is_side_work(thread)}
    return running | {each for when, each in _ended.copy() if time.monotonic() - when < _REMEMBER_SECONDS}


def start_thread(target: Callable[[], object], name: str, role: Role = Role.TRAINER) -> bool:
    """Start a daemon thread. False where none can start, as at exit on Python 3.12."""
    if sys.is_finalizing():  # Here `start` would wait for ever on a thread that never runs.
        return False
    try:
        _Thread(target, name, role).start()
    except RuntimeError:
        return False
    return True


class Background(Generic[R]):
    """One call, started in the background. Where no thread is running it, `result` does."""

    def __init__(self, call: Callable[[], R], name: str = "task", role: Role = Role.TRAINER) -> None:
        self._call, self._role = call, role
        self._done = threading.Event()
        self._error: BaseException | None = None
        self._runner = os.getpid() if start_thread(self._run, name, role) else None

    def _run(self) -> None:
        try:
            self._value = self._call()
        except BaseException as exc:
            self._error = exc
        self._done.set()

    def wait(self, timeout: float | None = None) -> bool:
        """Whether the call has ended. The timeout cannot apply where the call has to run in this thread."""
        if self._runner != os.getpid() and not self._done.is_set():
            self._done = threading.Event()
            self._run()
        if self._role is not Role.TRAINER:
            return self._done.wait(timeout)
        with activity.waiting():  # What we do for the trainer in the background is transfers.
            return self._done.wait(timeout)

    def result(self) -> R:
        self.wait()
        if self._error is not None:
            raise self._error
        return self._value


def in_order(call: Callable[[T], R], items: Iterable[T], width: int) -> Iterator[R]:
    """`map`, with up to `width` calls running ahead of the consumer."""
    running: deque[Background[R]] = deque()
    for item in items:
        running.append(Background(lambda item=item: call(item)))  # type: ignore[misc]
        if len(running) >= width:
            yield running.popleft().result()
    while running:
        yield running.popleft().result()


def run_all(call: Callable[[T], R], items: Iterable[T], width: int, stop: threading.Event | None = None) -> list[R]:
    """`map` on up to `width` threads. On an error or Ctrl-C, sets `stop`, lets running calls end, and raises it."""
    waiting = deque(enumerate(items))
    if len(waiting) <= 1 or width == 1:
        return [call(item) for _, item in waiting]
    stopped = stop or threading.Event()
    results: dict[int, R] = {}
    errors: list[BaseException] = []

    def work() -> None:
        while not stopped.is_set():
            try:
                position, item = waiting.popleft()
            except IndexError:
                return
            try:
                results[position] = call(item)
            except BaseException as exc:
                errors.append(exc)
                stopped.set()

    workers: list[Background[None]] = []
    try:
        workers.extend(Background(work, "transfer") for _ in range(min(width, len(waiting))))
        for worker in workers:
            worker.wait()
    except BaseException:
        stopped.set()
        for worker in workers:
            worker.wait(2.0)  # Long enough to see `stop`; a stalled call must not hold up Ctrl-C.
        raise
    if errors:
        raise errors[0]
    return [results[position] for position in sorted(results)]
