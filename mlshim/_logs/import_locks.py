"""Closes two gaps in Python's import locks, for as long as we import on a thread beside the trainer.

No import hook runs before those locks are taken, so importlib's own functions are wrapped.
"""

from __future__ import annotations

import _imp
import contextlib
import importlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

_machinery: Any = importlib._bootstrap


@contextlib.contextmanager
def guarded() -> Iterator[None]:
    """The guards hold for every thread. Only one thread at a time may be inside this block."""
    find_and_load, acquire = _machinery._find_and_load, _machinery._ModuleLock.acquire
    _machinery._ModuleLock.acquire = _without_the_global_lock(acquire)
    _machinery._find_and_load = _packages_first(find_and_load)
    try:
        yield
    finally:
        _machinery._find_and_load, _machinery._ModuleLock.acquire = find_and_load, acquire


def _packages_first(original: Callable[..., Any]) -> Callable[..., Any]:
    """Wait for a package before starting on one of its modules.

    Python locks `requests.adapters` before it looks at `requests`. If the trainer asked for the one while we were in
    the middle of the other, each would get the other's half-made module, and the trainer would die of an ImportError.
    """

    def find_and_load(name: str, import_: Callable[[str], object], *args: Any, **options: Any) -> Any:
        package = name.rpartition(".")[0]
        if package and package not in sys.modules:
            import_(package)
        while package:
            _machinery._lock_unlock_module(package)
            package = package.rpartition(".")[0]
        return original(name, import_, *args, **options)

    return find_and_load


def _without_the_global_lock(original: Callable[..., Any]) -> Callable[..., Any]:
    """Let go of the global import lock while waiting for a module.

    Finders run under that lock, and some import: setuptools' finder does, when TensorFlow asks for `distutils`. If it
    waited for a module of ours, which needs the lock to finish, both would wait for ever, unseen by Python's own check.
    """

    def acquire(module_lock: Any) -> Any:
        depth = 0
        try:
            with contextlib.suppress(RuntimeError):  # The only way to learn that this thread does not hold it.
                while True:
                    _imp.release_lock()
                    depth += 1
            return original(module_lock)
        finally:
            for _ in range(depth):
                _imp.acquire_lock()

    return acquire
