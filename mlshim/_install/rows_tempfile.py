"""Routes the removal of a `NamedTemporaryFile`, which saved `os.unlink` as a default argument."""

from __future__ import annotations

import os
import sys
from typing import Any

from mlshim._core.lexical import is_gs
from mlshim._install.routes import Function
from mlshim._install.table import Patch


def _with_present_unlink(original: Function) -> Function:
    def finish(self: Any, *args: Any, is_gs: Function = is_gs, unlink: Function = os.unlink, **options: Any) -> None:
        # Defaults, as in the original: this also runs while Python shuts down and modules are emptied.
        if is_gs(self.name):
            options["unlink"] = unlink
        original(self, *args, **options)

    return finish


_METHOD = "cleanup" if sys.version_info >= (3, 12) else "close"

PATCHES = (Patch("tempfile", f"_TemporaryFileCloser.{_METHOD}", _with_present_unlink),)
