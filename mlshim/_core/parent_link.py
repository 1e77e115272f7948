"""How a trainer and the parent of `mlshim run` talk: small files in the scratch folder, which outlive a crash."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import time

from mlshim._core import secrets

TYPE_CHECKING = False  # The trainer would wait for the parent to import `typing`.
if TYPE_CHECKING:
    from typing import Any

# "<the parent's pid>:<folder>". Every descendant inherits it.
VARIABLE = "_MLSHIM_PARENT"
MACHINES_RANK = "_MLSHIM_MACHINES_RANK"  # The RANK that the parent was started with.
FOLDER = "parent"  # Inside the scratch folder.

_shared = secrets.known()  # The parent has the same environment and command line to begin with.
_RANK = ".rank"
_joined = 0  # The pid of this process, if its reports go through the parent.
_joined_as_rank = False


class ParentLink:
    def __init__(self, folder: str, parent: int = 0) -> None:
        self.folder, self.parent = folder, parent
        self.is_ranks = folder.endswith(_RANK)
        """Whether this is the link of one rank, which is a folder inside that of the run."""
        self._run = os.path.dirname(folder) if self.is_ranks else folder
        self.dump = os.path.join(self._run, "stacks")
        """Where each Python process of the run prints its stacks on SIGURG."""
        self.muted = os.path.join(self._run, "muted")
        """A named pipe, in a job, for the lines that go to the log in place of the console."""

    def is_parent(self) -> bool:
        """Whether the parent started this very process, with no shell or launcher between."""
        return self.parent == os.getppid()

    def join(self, *, as_trainer: bool = False, as_launcher: bool = False) -> None:
        """Be known as a trainer or a launcher. With either keyword, reports go through the parent from now on.

        The parent follows one trainer at a time, so another that runs beside it reports for itself.
        """
        global _joined
        self.write(f"{os.getpid()}.joined", "")
        if as_trainer and self._lock("trainer", wait=False) is not None:
            for topic in ("watchdog", "preemption", "goodbye", "reason"):  # An earlier trainer's, in a script.
                with contextlib.suppress(OSError):
                    os.remove(os.path.join(self.folder, topic))
            self.tell("trainer", pid=os.getpid(), time=time.time(), direct=self.is_parent())
        elif not as_launcher:
            return
        _joined = os.getpid()

    def join_as_rank(self, **facts: object) -> None:
        """The parent follows each rank by a link of its own, from the moment that it hears these facts."""
        global _joined, _joined_as_rank
        import faulthandler

        self.join()
        own = self.of_rank(os.getpid())
        os.makedirs(own.folder, exist_ok=True)
        # On stderr, the stacks of ranks that crash together would be mixed, and nothing would say whose they are.
        faulthandler.enable(os.open(os.path.join(own.folder, "crash"), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600))
        own.tell("rank", **facts)
        _joined, _joined_as_rank = os.getpid(), True

    def of_rank(self, pid: int) -> ParentLink:
        return ParentLink(os.path.join(self._run, f"{pid}{_RANK}"), self.parent)

    def ranks(self) -> list[int]:
        return sorted(int(name.removesuffix(_RANK)) for name in os.listdir(self._run) if name.endswith(_RANK))

    def tell_exit(self, status: int) -> None:
        """Only the process that started a rank learns how it ended. For any other child this does nothing."""
        if os.path.isdir(self.folder):
            self.tell("exit", status=status, time=time.time())

    def has_joined(self, pid: int) -> bool:
        return os.path.exists(os.path.join(self.folder, f"{pid}.joined"))

    def _lock(self, name: str, *, wait: bool) -> int | None:
        """A descriptor that holds the lock, for this process and not its forks, until it is closed."""
        descriptor = os.open(os.path.join(self._run, f"{name}.lock"), os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            if hasattr(os, "lockf"):
                os.lockf(descriptor, os.F_LOCK if wait else os.F_TLOCK, 0)
        except (BlockingIOError, PermissionError):
            os.close(descriptor)
            return None
        return descriptor

    def offer_stacks(self) -> None:
        import faulthandler

        if hasattr(faulthandler, "register"):
            # SIGURG is ignored by default, so it cannot kill a process that lacks this handler.
            faulthandler.register(signal.SIGURG, os.open(self.dump, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600))

    def stacks_of(self, pid: int, seconds: float = 2.0) -> str:
        """faulthandler's dump of any Python process of the run, or nothing. A thread's ID aims the signal at that one.

        Only for a process that is stalled or about to be killed: a dump by signal can crash a busy one.
        """
        dump = ""
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            if (lock := self._lock("stacks", wait=True)) is not None:  # All share the file.
                stack.callback(os.close, lock)
            os.truncate(self.dump, 0)
            os.kill(pid, signal.SIGURG)
            file = stack.enter_context(open(self.dump, encoding="ascii", errors="replace"))
            deadline = time.monotonic() + seconds
            while time.monotonic() < deadline:
                time.sleep(0.1)
                if not (more := file.read()) and dump:
                    break
                dump += more
        return dump

    def write(self, name: str, text: str) -> bool:
        """Replace a file in one step. False where that fails, as on a full disk."""
        path = os.path.join(self.folder, name)
        try:
            with open(f"{path}.part", "w", encoding="utf-8") as file:
                file.write(text)
            os.replace(f"{path}.part", path)
        except OSError:
            return False
        return True

    def tell(self, topic: str, **facts: object) -> None:
        self.write(topic, json.dumps(facts))

    def heard(self, topic: str) -> dict[str, Any] | None:
        try:
            with open(os.path.join(self.folder, topic), encoding="utf-8") as file:
                return dict(json.load(file))
        except (OSError, ValueError):
            return None

    def share_secrets(self) -> None:
        """The parent redacts the trainer's output, so it must know the secrets that turned up after the start."""
        global _shared
        if new := (known := secrets.known()) - _shared:
            self.tell(f"{time.monotonic_ns()}.secrets", values=list(new))
            _shared = known

    def take_secrets(self) -> None:
        """In the parent, which keeps them in memory only."""
        for text in self._take(".secrets"):
            secrets.remember(json.loads(text)["values"])

    def hand_over(self, report: str) -> bool:
        return self.write(f"{time.monotonic_ns():020}.report", report)

    def take_reports(self) -> list[str]:
        return self._take(".report")

    def _take(self, suffix: str) -> list[str]:
        texts = []
        with contextlib.suppress(OSError):
            for name in sorted(name for name in os.listdir(self.folder) if name.endswith(suffix)):
                with open(os.path.join(self.folder, name), encoding="utf-8") as file:
                    texts.append(file.read())
                os.remove(file.name)
        return texts


def to_run() -> ParentLink | None:
    """The link, in any process beneath `mlshim run`, for as long as the parent listens."""
    pid, _, folder = os.environ.get(VARIABLE, "").partition(":")
    if not pid.isdigit() or not os.path.isdir(folder):
        return None
    try:
        if os.name == "posix":
            os.kill(int(pid), 0)
    except OSError:
        return None
    return ParentLink(folder, int(pid))


def to_parent() -> ParentLink | None:
    """The link, in a process whose reports go through the parent."""
    link = to_run() if _joined == os.getpid() else None
    return link.of_rank(_joined) if link and _joined_as_rank else link
