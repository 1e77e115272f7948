"""Finds in a log what its processes would have reported, and the statuses that the service gives."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from mlshim._core.identity import Identity
from mlshim._reports import causes, statuses
from mlshim._reports.history import Process
from mlshim._reports.log_files import Line
from mlshim._reports.report import Report

_EXIT = re.compile(
    r"(?:replica (?P<task>[\w-]{1,63}(?: \d{1,9})?) )?(?P<memory>ran out.of.memory and )?"
    r"exited with (?:a )?(?:non-zero )?(?:exit )?(?:status|code)(?: of)?:? (?P<status>-?\d{1,9})"
)


@dataclass(frozen=True)
class Exit:
    status: int
    task: str | None = None
    out_of_memory: bool = False

    @property
    def subject(self) -> str:
        who = f"Replica {self.task}: exit status" if self.task else "Exit status"
        signal = None if self.out_of_memory else statuses.decode(self.status).signal
        return f"{who} {self.status}" + (f" is {signal}" if signal else "")

    @property
    def meaning(self) -> str:
        return (
            "the service says that it ran out of memory" if self.out_of_memory else statuses.decode(self.status).meaning
        )

    @property
    def headline(self) -> str:
        return f"{self.subject}: {self.meaning}"

    @property
    def fix(self) -> str | None:
        return statuses.LESS_MEMORY if self.out_of_memory else statuses.decode(self.status).fix


def is_status(number: int) -> bool:
    return -64 <= number <= 255


def read(lines: Sequence[Line]) -> tuple[list[Process], list[Exit]]:
    text = "\n".join(line.text for line in lines)
    # gcloud prints the message as one quoted string, with its line breaks spelled out.
    reports = [
        Report("log", f"{cause.detail}", None, cause.fix, cause.check, time=0, task="", name="", rank=None)
        for cause in causes.diagnose(text.replace("\\n", "\n"))
    ]
    exits = (Exit(int(found["status"]), found["task"], bool(found["memory"])) for found in _EXIT.finditer(text))
    processes = [Process(Identity("", ""), reports=reports)] if reports else []
    return processes, [each for each in dict.fromkeys(exits) if is_status(each.status)]
