"""Puts a container's absolute paths, such as /app, on a machine that does not have them."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mlshim._rehearsal.observer import EVERYWHERE, SYSTEM, TEMPORARY, above, under

_NEVER = ("/proc", "/sys", "/dev", *TEMPORARY)


def grafts(root: Path, places: Mapping[str, Any], folder: str = "/") -> dict[str, str]:
    """Each path that the image has, with its place under `root`. A folder that the job needs of ours is shared."""
    found: dict[str, str] = {}
    for name in sorted(os.listdir(root / folder[1:])):
        path = folder + name
        needed = under(path, SYSTEM) or path in EVERYWHERE or above(path, [*places["job"], *places["python"]])
        if path in _NEVER:
            continue
        if not (needed and os.path.isdir(path)):
            found[path] = str(root / path[1:])
        elif (root / path[1:]).is_dir():
            found.update(grafts(root, places, f"{path}/"))
    return found


def moved(text: str, grafts: Mapping[str, str]) -> str:
    """With each of these paths replaced by its place."""
    paths = "|".join(map(re.escape, grafts))
    return re.sub(rf"(?<![\w./-])(?:{paths})(?![\w.-])", lambda found: grafts[found[0]], text) if grafts else text
