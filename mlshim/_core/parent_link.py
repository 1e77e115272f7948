"""How a trainer and the parent of `mlshim run` talk: small files in the scratch folder, which outlive a crash."""

from __future__ import annotations

import contextlib
import json
import os
import time

from mlshim._core import secrets

TYPE_CHECKING = False  # The trainer would wait for the parent to import `typing`.
if TYPE_CHECKING:
    from typing import Any

# "<the parent's pid>:<folder>". The trainer's own children inherit it, but have another parent.
VARIABLE = "_MLSHIM_PARENT"
FOLDER = "parent"  # Inside the scratch folder.

_shared = secrets.known()  # The parent has the same environment and command line to begin with.


class ParentLink:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.dump = os.path.join(folder, "stacks")
        """Where the trainer prints its stacks on SIGURG."""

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


def to_parent() -> ParentLink | None:
    """The link, in the process that `mlshim run` started, for as long as the parent lives."""
    pid, _, folder = os.environ.get(VARIABLE, "").partition(":")
    return ParentLink(folder) if pid == str(os.getppid()) else None
