"""`mlshim rehearse`."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

from mlshim._cli import rehearse_words
from mlshim._cli.main import use_colour
from mlshim._core.errors import UserError
from mlshim._core.secrets import learn, redact
from mlshim._jobspec import images
from mlshim._jobspec import packages as _packages
from mlshim._jobspec.submission import SEND_THE_WHEEL, Stopped, Submission, limit, some
from mlshim._rehearsal import attempt, cluster, judge_code, verdict
from mlshim._rehearsal import buckets as _buckets
from mlshim._rehearsal import code as _code
from mlshim._rehearsal import environment as _environment
from mlshim._rehearsal.buckets import locate_packages
from mlshim._rehearsal.evidence import Evidence
from mlshim.findings import Finding
from mlshim.testing import LocalCloud


def main(argv: list[str]) -> int:
    options, submission = rehearse_words.read(argv)
    for pool in submission.pools:
        learn(pool.args, pool.env)
    sources = [_buckets.parse_source(text) for text in options.bucket]
    if submission.package_path:
        _packages.check_source(submission.package_path)
    image = images.describe(submission, options.image_requirements, options.image_package)
    submission.pools, resized = cluster.resize(submission.pools, options.workers)
    findings, evidence = [*submission.warnings, *resized], None
    with contextlib.ExitStack() as stack:
        # The replicas have sessions of their own, so they would outlive an end that skipped our clean-up.
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) == signal.SIG_DFL:  # Not under nohup.
                stack.callback(signal.signal, number, signal.signal(number, signal.default_int_handler))
        scratch = Path(
            stack.enter_context(tempfile.TemporaryDirectory(prefix="rehearsal-", ignore_cleanup_errors=True))
        )
        try:
            cloud = stack.enter_context(LocalCloud())
        except ImportError as exc:
            raise UserError(str(exc)) from None
        buckets = _buckets.Buckets(cloud, submission, sources)
        for name in options.read_only_bucket:
            buckets.make_read_only(name)
        if options.no_logs_writer:
            cloud.deny("logging.logEntries.create")
        try:
            stage = _prepare(submission, image, buckets, options.python, scratch.resolve(), findings)
            evidence = Evidence(submission, stage, buckets, _run(submission, stage, cloud, options, scratch.resolve()))
            findings = verdict.judge(
                evidence, findings, preempted=options.preempt_after is not None, logs_writer=not options.no_logs_writer
            )
        except Stopped as stop:
            findings.append(stop.finding)
        text, status = verdict.conclude(findings, evidence, colour=use_colour())
    print(file=sys.stderr, flush=True)
    print(text)
    return status


def _say(text: str) -> None:
    print(f"mlshim rehearse: {redact(text)}", file=sys.stderr, flush=True)


def _prepare(
    submission: Submission,
    image: images.Image,
    buckets: _buckets.Buckets,
    python_asked: str | None,
    scratch: Path,
    findings: list[Finding],
) -> attempt.Setup:
    """Build and install the job. What is found on the way goes into `findings`, which outlast a `Stopped`."""
    began = time.time()
    files = locate_packages(submission, buckets.cloud, scratch)
    python, substitute = _environment.choose_python(image, python_asked)
    findings += substitute
    if not image.known:
        what = f"what {image.name} holds is unknown" if image.name else "no image is named"
        fix = "Say what it holds with --image, --image-package or --image-requirements."
        findings.append(limit(f"{what}, so the job got only Python and its own dependencies", fix))
    layer, cached = _environment.prepare_image(image, python, _say)
    environment = _environment.Environment(python, layer, scratch / "environment")

    _say("building and installing the job")
    source = submission.package_path
    packages = [
        _packages.inspect(file or _packages.build_sdist(source or Path(), layer / "bin" / "python", scratch))
        for file in files
    ]
    _environment.install_job(environment, packages, submission.local_package, None if python_asked else image.python)
    if submission.pools[0].entry == ("-m", "mlshim") and not environment.provides("mlshim"):
        raise Stopped(Finding("install", "fail", "the job runs mlshim, which it does not install", SEND_THE_WHEEL))
    names = ", ".join(package.path.name for package in packages) or "the local package"
    onto = f"{'the cached' if cached else 'a new'} copy of {(image.name or 'a bare Python').rpartition('/')[2]}"
    findings.append(Finding("install", "ok", f"{names} on {onto}, in {time.time() - began:.1f} s"))

    code = _code.gather(submission, environment, packages, scratch)
    scanned, literals = judge_code.scan(submission, environment, code, scratch)
    findings += [*judge_code.versions(environment), *scanned]
    code = dataclasses.replace(code, paths=literals)
    variables = cluster.cloud_variables(buckets.cloud)
    users = [Path.cwd(), code.source, *(source.folder for source in buckets.sources)]
    places = {
        "began": began,
        "job": [str(scratch), str(layer), os.path.dirname(variables["GOOGLE_APPLICATION_CREDENTIALS"])],
        "python": [str(Path(python.path).parents[1] / "lib"), os.path.dirname(python.path)],
        "users": [str(folder) for folder in users if folder],
    }
    return attempt.Setup(environment, code, variables, places)


def _run(
    submission: Submission, stage: attempt.Setup, cloud: LocalCloud, options: argparse.Namespace, scratch: Path
) -> list[attempt.Attempt]:
    clock = attempt.Clock(options.time_limit, options.hang_after, options.preempt_after)
    attempts: list[attempt.Attempt] = []
    while not attempts or attempts[-1].ending == "preempted":
        tasks = cluster.tasks(submission)
        verb = "restarting" if attempts else "starting"
        _say(f"{verb} {tasks[0].pool.entry[-1]} as {some([task.name for task in tasks])}")
        attempts.append(attempt.run(tasks, stage, cloud, scratch / f"attempt-{len(attempts) + 1}", clock))
        clock = dataclasses.replace(clock, preempt_after=None)
    return attempts
