"""`setup_logging`: the root logger's configuration for a laptop or a job, and its exact undoing."""

from __future__ import annotations

import contextlib
import logging
import types
from typing import TYPE_CHECKING, Any, Literal

from mlshim._core import handlers, identity, notices, scratch, spawning
from mlshim._logs import console, levels

if TYPE_CHECKING:
    from mlshim._logs.copying import Copier

_PLACES = ("auto", "cloud", "stdout")

_place: str | None = None
_asked = False
_copier: Copier | None = None
_handlers: list[logging.Handler] = []
_undo_handlers = contextlib.ExitStack()
_level_before = logging.WARNING
_level_set: int | None = None


def setup_logging(level: int | str | None = None, *, to: Literal["auto", "cloud", "stdout"] = "auto") -> None:
    """Send Python's logging to the console on a laptop, and to Cloud Logging in a job.

    `level` is the root logger's, and defaults to `--verbosity`. Where nobody sets one, the trainer's own code logs
    from INFO up and libraries from WARNING. `to="stdout"` prints one line of JSON a record in place of calling the
    API; `to="cloud"` calls the API from anywhere. A second call changes only what it is given.
    """
    if to not in _PLACES:
        raise ValueError(f"to={to!r} is not a place for logs: use one of {', '.join(map(repr, _PLACES))}")
    _set_up(None if level is None else _level_number(level), (_place or to) if to == "auto" else to, asked=True)
    spawning.repeat("setup_logging", level=_level_set, to=_place)


def copy_logging() -> bool:
    """For a trainer that has not asked: store what it logs, and add no handler. False where it has asked already."""
    if _place is not None:
        return False
    _set_up(None, "auto", asked=False)
    return True


def _set_up(level: int | None, place: str, *, asked: bool) -> None:
    global _place, _asked, _level_before, _level_set
    levels.watch(asked=asked)
    if _place is None:
        _level_before = logging.root.level
        level = _verbosity() if level is None else level
    if (place, asked) != (_place, _asked) or not all(handler in logging.root.handlers for handler in _handlers):
        _undo_handlers.close()
        _attach(place, asked=asked)
        _place, _asked = place, asked
    if level is not None:
        _level_set = level
        logging.root.setLevel(level)
    if _copier is not None:
        _copier.level = _level_set


def undo() -> None:
    """Put back what `setup_logging` changed. Entries already logged are still delivered."""
    global _place, _level_set, _copier
    if _place is None:
        return
    _undo_handlers.close()
    if logging.root.level == _level_set:
        logging.root.setLevel(_level_before)
    spawning.forget("setup_logging")
    _place = _level_set = _copier = None


def _level_number(level: int | str) -> int:
    # logging knows NOTSET, and any name that the trainer has added.
    number = (identity.log_level(level) or logging.getLevelName(level)) if isinstance(level, str) else level
    if not isinstance(number, int) or isinstance(number, bool):
        raise ValueError(
            f"level={level!r} is not a log level: use a number, or DEBUG, INFO, WARNING, ERROR or CRITICAL"
        )
    return number


def _verbosity() -> int | None:
    text = identity.flag_value("verbosity")
    level = identity.log_level(text)
    # A number there belongs to absl or to the trainer, each with a scale of its own.
    if text and level is None and not text.lstrip("-").isdigit():
        notices.warn_once("--verbosity names no log level, so it sets none: give DEBUG, INFO, WARNING or ERROR")
    return level


def _attach(place: str, *, asked: bool) -> None:
    inside = identity.inside_job()
    _undo_handlers.callback(_handlers.clear)
    _undo_handlers.callback(levels.add_info())
    if inside or place != "auto":
        _attach_entries(place, asked=asked, inside=inside)
    if not inside and place != "stdout":
        _add(console.ConsoleHandler())
    if _handlers:
        _keep_basic_config_working()


def _add(handler: logging.Handler) -> None:
    _handlers.append(handler)
    # First, so that a record is stored before a handler of the trainer's can end the process over it.
    logging.root.handlers = [handler, *logging.root.handlers]
    _undo_handlers.callback(logging.root.removeHandler, handler)


def _attach_entries(place: str, *, asked: bool, inside: bool) -> None:
    global _copier
    from mlshim._logs import copying, delivery, handler  # A laptop has no use for these.

    outlet = handler.StdoutHandler() if place == "stdout" else handler.StackdriverHandler()
    _undo_handlers.callback(delivery.outlets.pop, id(outlet), None)
    # Without a parent, a crash takes the end of the journal with it, and the console is all that is left.
    mutes = place == "stdout" or (inside and scratch.has_parent())
    _copier = copying.Copier(outlet, mutes=mutes, asked=asked)
    _undo_handlers.callback(_copier.undo)
    if asked:
        _add(copying.RootHandler(_copier))


def _keep_basic_config_working() -> None:
    """`basicConfig` does nothing once the root has a handler, so ours would cost the trainer its log file.

    The function is changed in place, since `from logging import basicConfig` may have come first.
    """
    function: Any = logging.basicConfig
    while hasattr(function, "__wrapped__"):
        function = function.__wrapped__
    in_place = getattr(function, "__globals__", None) is vars(logging)  # Unless somebody has replaced it.
    original = types.FunctionType(function.__code__, function.__globals__) if in_place else logging.basicConfig

    def basic_config(**options: Any) -> None:
        root = logging.root
        with handlers.configuration_lock():
            ours, last_resort = [handler for handler in root.handlers if handler in _handlers], logging.lastResort
            if ours:
                logging.lastResort = ours[0]  # For what other threads log meanwhile.
            root.handlers = [handler for handler in root.handlers if handler not in ours]
            try:
                original(**options)
            finally:
                root.handlers, logging.lastResort = [*ours, *root.handlers], last_resort

    if not in_place:
        _undo_handlers.callback(setattr, logging, "basicConfig", logging.basicConfig)
        logging.basicConfig = basic_config
        return
    for name, value in (("__kwdefaults__", {"_call": basic_config}), ("__code__", _forward.__code__)):
        _undo_handlers.callback(setattr, function, name, getattr(function, name))
        setattr(function, name, value)


def _forward(*, _call: Any = None, **options: Any) -> None:
    _call(**options)
