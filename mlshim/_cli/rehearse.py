"""`mlshim rehearse`."""

from __future__ import annotations

import dataclasses
import os
import sys

from mlshim._cli import rehearse_words
from mlshim._rehearsal.rehearse import rehearse, rehearse_script


def main(argv: list[str]) -> int:
    options, job, warnings = rehearse_words.read(argv)
    if not isinstance(job, list):
        outcome = rehearse(job, options, warnings)
    elif [os.path.basename(job[0]), *job[1:2]] == ["mlshim", "submit"]:  # Only read, as a gcloud line is.
        from mlshim._cli import submit, submit_words

        own = submit_words.read(job[2:])
        submission, buckets = submit.Submission(own), [*options.buckets, *own.bucket]
        outcome = submission.rehearse(dataclasses.replace(options, buckets=buckets), list(submission.findings()))
    else:
        outcome = rehearse_script(job, options)
    print(file=sys.stderr, flush=True)
    print(outcome.report)
    return outcome.status
