"""`mlshim rehearse`."""

from __future__ import annotations

import sys

from mlshim._cli import rehearse_words
from mlshim._rehearsal.rehearse import rehearse, rehearse_script


def main(argv: list[str]) -> int:
    options, job, warnings = rehearse_words.read(argv)
    outcome = rehearse_script(job, options) if isinstance(job, list) else rehearse(job, options, warnings)
    print(file=sys.stderr, flush=True)
    print(outcome.report)
    return outcome.status
