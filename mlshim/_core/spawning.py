"""Repeats mlshim's set-up calls in workers that start as a fresh interpreter. Forked ones inherit their effect.

multiprocessing and loky send each such worker a pickled dict before anything else, and ignore keys that they do not
know. One more entry, which makes the calls as it is unpickled, reaches exactly those workers before they import the
trainer. Other subprocesses are reached only under `mlshim run`, by its `sitecustomize`.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from mlshim._core import import_hooks, notices

_SENDERS = ("multiprocessing.spawn", "joblib.externals.loky.backend.spawn", "loky.backend.spawn")

# Source text, since the worker may be unable to import mlshim until it has the parent's path. It would take on that
# path and command line a moment later anyway.
_START = """
import sys
sys.path[:], sys.argv = path, argv
for name, keywords in calls.items():
    try:
        import mlshim
        getattr(mlshim, name)(**keywords)
    except Exception as exc:
        print(f"mlshim: this worker runs without {name}(): {type(exc).__name__}: {exc}", file=sys.stderr)
"""

_calls: dict[str, dict[str, Any]] = {}
_wrapped: list[tuple[ModuleType, Callable[..., Any], Callable[..., Any]]] = []


def repeat(name: str, **keywords: Any) -> None:
    """Have each worker that is spawned from now on call the public function of this name first."""
    if not _calls:
        for sender in _SENDERS:
            import_hooks.watch(sender, _wrap)  # Importing multiprocessing ourselves would slow every start by 10 ms.
            if module := sys.modules.get(sender):
                _wrap(module)
    _calls[name] = keywords


def forget(name: str) -> None:
    if _calls.pop(name, None) is None or _calls:
        return
    for sender in _SENDERS:
        import_hooks.unwatch(sender, _wrap)
    while _wrapped:
        module, original, ours = _wrapped.pop()
        if vars(module).get("get_preparation_data") is ours:  # Someone else's patch over ours stays.
            vars(module)["get_preparation_data"] = original


class _CallsOnArrival:
    def __reduce__(self) -> tuple[Any, ...]:
        # The very list that the dict holds, so that the worker's `sys.argv` stays the one that the calls saw.
        return exec, (_START, {"path": sys.path, "argv": sys.argv, "calls": dict(_calls)})


def _wrap(module: ModuleType) -> None:
    original = vars(module).get("get_preparation_data")
    if original is None:
        notices.warn_once(f"workers that {module.__name__} starts will run without mlshim: this version does not fit")
        return

    @functools.wraps(original)
    def get_preparation_data(*args: Any, **options: Any) -> dict[str, Any]:
        return {**original(*args, **options), "mlshim": _CallsOnArrival()}

    vars(module)["get_preparation_data"] = get_preparation_data
    _wrapped.append((module, original, get_preparation_data))
