"""The rows for what writes outside Python: subprocesses, and the link by which native code reaches the write area."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Iterator
from typing import Any

from mlshim._core import lifecycle, scratch, settings
from mlshim._core.lexical import LOCAL_FOLDER, mentions_gs
from mlshim._install.routes import Function, load
from mlshim._install.table import Patch, Row, Step
from mlshim._mirror import rescue

_FILE_CLOCK_LAG_NS = 20_000_000  # Files get their times from a clock that ticks.


def _write_area() -> Any:
    """None unless there is one. A laptop is spared the import."""
    module = sys.modules.get("mlshim._mirror.write_area")
    # Another thread, such as the watchdog, may list a folder while that import is under way.
    return module if module and hasattr(module, "leave") and module.path() else None


def _start_sweeps(_: object) -> Any:
    return load("_mirror.sweeps.start")() if scratch.SHARED in os.environ or settings.may_be_in_job() else None


def _before_a_program(args: Any) -> None:
    if _write_area():
        load("_mirror.sweeps.make_known_folders")(_words(args))


def _words(args: Any) -> list[str]:
    items = args if isinstance(args, list | tuple) else [args]
    return [os.fsdecode(item) for item in items if isinstance(item, str | bytes | os.PathLike)]


def _popen(original: Function) -> Function:
    def __init__(self: Any, args: Any, *rest: Any, **options: Any) -> None:
        self._mlshim_started_ns = time.time_ns()
        if any(mentions_gs(word) for word in _words(args)):
            _before_a_program(args)
            if isinstance(args, list | tuple) and not options.get("shell") and not options.get("executable"):
                return load("_files.programs.start")(original, self, args, *rest, **options)
        return original(self, args, *rest, **options)

    return __init__


def _after_a_program(status: int, started_ns: int) -> None:
    if "mlshim._mirror.holds" in sys.modules:
        load("_mirror.holds.collect")()
    if _write_area():  # A failure casts no doubt on what was written before the program began.
        load("_mirror.sweeps.sweep")(ended_well=not status, since_ns=started_ns - _FILE_CLOCK_LAG_NS if status else 0)


def _after_waiting(process: Any, status: int | None) -> None:
    if status is not None and vars(process).setdefault("_mlshim_ended", token := object()) is token:
        if "mlshim._files.programs" in sys.modules:
            load("_files.programs.finish")(process.pid, status)
        _after_a_program(status, vars(process).get("_mlshim_started_ns", 0))


def _waiting(original: Function) -> Function:
    def wait(self: Any, *args: Any, **options: Any) -> Any:
        _after_waiting(self, status := original(self, *args, **options))
        return status

    return wait


def _awaiting(original: Function) -> Function:
    async def wait(self: Any) -> Any:
        _after_waiting(self, status := await original(self))
        return status

    return wait


def _system(original: Function) -> Function:
    def system(command: Any) -> int:
        _before_a_program(command)
        started_ns, status = time.time_ns(), original(command)
        _after_a_program(status, started_ns)
        return status

    return system


def _chdir(original: Function) -> Function:
    def chdir(path: Any) -> None:
        original(path)
        if write_area := _write_area():
            write_area.follow_chdir()
        rescue.note_directory()

    return chdir


def _holds_the_link(path: Any) -> bool:
    """Python's listings leave it out, or `copytree(".")` would follow it. Not by descriptor: `rmtree` must see it."""
    if not (write_area := _write_area()) or not (path is None or isinstance(path, str | bytes | os.PathLike)):
        return False
    folder = os.fsdecode(path or ".")
    return folder[:4] != "gs:/" and write_area.target_of(f"{folder}/{LOCAL_FOLDER}") is not None


def _listdir(original: Function) -> Function:
    def listdir(path: Any = None) -> list[Any]:
        names = original(path)
        return [name for name in names if os.fsdecode(name) != LOCAL_FOLDER] if _holds_the_link(path) else names

    return listdir


class _WithoutLink:
    def __init__(self, entries: Any) -> None:
        self._entries, self.close = entries, entries.close

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        entry = next(self._entries)
        return next(self._entries) if os.fsdecode(entry.name) == LOCAL_FOLDER else entry

    def __enter__(self) -> _WithoutLink:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _scandir(original: Function) -> Function:
    return lambda path=None: _WithoutLink(original(path)) if _holds_the_link(path) else original(path)


def _after_workers() -> None:
    """They may have used the mirror, though this process has not even imported it."""
    if lifecycle.has_started_workers():
        load("_mirror.area.leave_all")()


lifecycle.after_exit_handlers(_after_workers)

WRAPPERS = {"chdir": _chdir, "listdir": _listdir, "scandir": _scandir}
"""For the local calls of these functions of `os`, whose rows are the standard library's."""

FILES: tuple[Row, ...] = (
    Patch("subprocess", "Popen.__init__", _popen),
    *(Patch("subprocess", f"Popen.{name}", _waiting) for name in ("wait", "poll")),
    Patch("asyncio.subprocess", "Process.wait", _awaiting),
    Patch("os", "system", _system, sweep=True),
    Step("builtins", _start_sweeps),
    Step("builtins", lambda _: rescue.start()),
)
