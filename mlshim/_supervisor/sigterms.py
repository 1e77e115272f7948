"""The parent's record of a SIGTERM. It is stored at once, since the SIGKILL that follows takes the parent too."""

from __future__ import annotations

import time

from mlshim._core import identity, threads
from mlshim._core.parent_link import ParentLink
from mlshim._reports import publish
from mlshim._reports.report import Report, cleaned
from mlshim._supervisor.delivery import Delivery
from mlshim._watch import silent

_DYING_SECONDS = 0.5  # A program that has ended by then gets the ending's report just as soon.


class SigtermRecord:
    def __init__(self, link: ParentLink, delivery: Delivery) -> None:
        self._link, self._delivery = link, delivery
        self._arrived: Report | None = None
        self._is_sent = False

    def arrive(self) -> None:
        if self._arrived is None and not identity.is_parameter_server():
            self._arrived = silent.sigterm_arrived()

    def _listen(self) -> Report | None:
        if self._arrived is None and self._link.heard("sigterm") is not None:  # It went straight to the trainer.
            self.arrive()
        return self._arrived

    def look(self) -> None:
        if (arrived := self._listen()) and not self._is_sent and time.time() - arrived.time >= _DYING_SECONDS:
            self._is_sent = True
            threads.Background(lambda: publish.mention(arrived)).wait(1.0)
            self._delivery.send_report(cleaned(arrived))

    def conclude(self, status: int, report: Report | None) -> Report | None:
        """The ending's report, given what it would be had there been no SIGTERM."""
        if (arrived := self._listen()) is None or (report is not None and report.kind == "preempted"):
            return report
        if report is None or (report.kind == "exit" and report.known_cause is None):
            return silent.exit_after_sigterm(arrived, status)
        report.notes.append(f"SIGTERM had arrived {max(report.time - arrived.time, 0):.0f} s before.")
        return report
