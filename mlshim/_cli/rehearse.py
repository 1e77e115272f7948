"""`mlshim rehearse`."""

from __future__ import annotations

import sys

from mlshim._cli import rehearse_words
from mlshim._rehearsal.rehearse import rehearse


def main(argv: list[str]) -> int:
    options, spec, warnings = rehearse_words.read(argv)
    outcome = rehearse(spec, options, warnings)
    print(file=sys.stderr, flush=True)
    print(outcome.report)
    return outcome.status
