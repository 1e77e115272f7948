"""Keeps a fork server from importing the trainer before `install()` can reach it. `spawning` does the rest."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from mlshim._install.table import Patch


def _without_preloaded_main(original: Callable[[Any], None]) -> Callable[[Any], None]:
    def ensure_running(server: Any) -> None:
        # Only workers are sent the call, so a trainer imported in the server would run unpatched.
        preload = server._preload_modules
        server._preload_modules = [name for name in preload if name != "__main__"]
        try:
            original(server)
        finally:
            server._preload_modules = preload

    return ensure_running


PATCHES = (Patch("multiprocessing.forkserver", "ForkServer.ensure_running", _without_preloaded_main),)
