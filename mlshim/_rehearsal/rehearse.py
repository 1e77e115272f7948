"""A rehearsal from its start to its verdict."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import signal
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mlshim._core.errors import UserError
from mlshim._core.secrets import learn, redact
from mlshim._jobspec import images, packages
from mlshim._jobspec.messages import SEND_THE_WHEEL, Stopped, limit, some
from mlshim._jobspec.spec import JobSpec
from mlshim._rehearsal import attempt, cluster, judge_code, verdict
from mlshim._rehearsal.buckets import SeededBuckets, locate_packages, parse_source
from mlshim._rehearsal.code import Code, gather
from mlshim._rehearsal.environment import Environment, choose_python, install_job, prepare_image
from mlshim._rehearsal.evidence import Evidence
from mlshim.findings import Finding
from mlshim.testing import LocalCloud


@dataclass(frozen=True)
class Options:
    """The options of `mlshim rehearse`, and what `mlshim submit` knows about a container."""

    buckets: Sequence[str] = ()
    read_only_buckets: Sequence[str] = ()
    image: str | None = None
    image_requirements: str | None = None
    image_packages: Sequence[str] = ()
    python: str | None = None
    workers: int | None = None
    logs_writer: bool = True
    preempt_after: float | None = None
    time_limit: float = 600.0
    hang_after: float = 60.0
    colour: bool = False

    folder: Path | None = None
    """All the files in a container's working directory. Its command then starts the trainer and installs nothing."""
    source: Path | None = None
    """The user's folder that `folder` was packed from, so that a file which was left out can be named."""


def rehearse(spec: JobSpec, options: Options, warnings: Sequence[Finding] = ()) -> verdict.Outcome:
    """Run the job on this machine. Its output goes to stderr as it comes."""
    for pool in spec.pools:
        learn(pool.args, pool.env)
    if not spec.primary.module and not spec.local_package and not options.folder:
        raise UserError("this job runs a custom container, and only Python packages can be rehearsed")
    sources = [parse_source(text) for text in options.buckets]
    if spec.package_path:
        packages.check_source(spec.package_path)
    image = images.describe(spec, options.image_requirements, options.image_packages, options.image)
    pools, resized = cluster.resize(spec.pools, options.workers)
    spec = cluster.as_started(dataclasses.replace(spec, pools=pools))
    findings, evidence = [*warnings, *resized], None
    with contextlib.ExitStack() as stack:
        # The replicas have sessions of their own, so they would outlive an end that skipped our clean-up.
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) == signal.SIG_DFL:  # Not under nohup.
                stack.callback(signal.signal, number, signal.signal(number, signal.default_int_handler))
        scratch = Path(
            stack.enter_context(tempfile.TemporaryDirectory(prefix="rehearsal-", ignore_cleanup_errors=True))
        ).resolve()
        try:
            cloud = stack.enter_context(LocalCloud())
        except ImportError as exc:
            raise UserError(str(exc)) from None
        buckets = SeededBuckets(cloud, spec, sources)
        for name in options.read_only_buckets:
            buckets.make_read_only(name)
        if not options.logs_writer:
            cloud.deny("logging.logEntries.create")
        try:
            stage = _prepare(spec, image, buckets, options, scratch, findings)
            evidence = Evidence(spec, stage, buckets, _run(spec, stage, cloud, options, scratch))
            findings = verdict.judge(
                evidence, findings, preempted=options.preempt_after is not None, logs_writer=options.logs_writer
            )
        except Stopped as stop:
            findings.append(stop.finding)
        return verdict.conclude(findings, evidence, colour=options.colour)


def check_imports(spec: JobSpec, folder: Path, source: Path | None = None) -> list[Finding]:
    """What reading a container's code shows, with nothing installed or run. The arguments are as in `Options`."""
    with tempfile.TemporaryDirectory(prefix="rehearsal-") as scratch:
        return judge_code.scan(spec, sys.executable, Code.of_folder(folder, source), Path(scratch))[0]


def _say(text: str) -> None:
    print(f"mlshim rehearse: {redact(text)}", file=sys.stderr, flush=True)


def _prepare(
    spec: JobSpec,
    image: images.Image,
    buckets: SeededBuckets,
    options: Options,
    scratch: Path,
    findings: list[Finding],
) -> attempt.Setup:
    """Build and install the job. What is found on the way goes into `findings`, which outlast a `Stopped`."""
    began = time.time()
    files = locate_packages(spec, buckets.cloud, scratch)
    python, substitute = choose_python(image, options.python)
    findings += substitute
    if not image.known:
        what = f"what {image.name} holds is unknown" if image.name else "no image is named"
        fix = "Say what it holds with --image, --image-package or --image-requirements."
        findings.append(limit(f"{what}, so the job got only Python and its own dependencies", fix))
    layer, cached = prepare_image(image, python, _say)
    environment = Environment(python, layer, scratch / "environment")

    _say("building and installing the job")
    source = spec.package_path
    built = [
        packages.inspect(file or packages.build_sdist(source or Path(), layer / "bin" / "python", scratch))
        for file in files
    ]
    install_job(environment, built, spec.local_package, None if options.python else image.python)
    if spec.primary.module == "mlshim" and not environment.provides("mlshim"):
        raise Stopped(Finding("install", "fail", "the job runs mlshim, which it does not install", SEND_THE_WHEEL))
    names = ", ".join(package.path.name for package in built) or "the local package"
    onto = f"{'the cached' if cached else 'a new'} copy of {(image.name or 'a bare Python').rpartition('/')[2]}"
    findings.append(Finding("install", "ok", f"{names} on {onto}, in {time.time() - began:.1f} s"))

    code = (
        Code.of_folder(options.folder, options.source) if options.folder else gather(spec, environment, built, scratch)
    )
    scanned, literals = judge_code.scan(spec, environment.executable, code, scratch)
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
    spec: JobSpec, stage: attempt.Setup, cloud: LocalCloud, options: Options, scratch: Path
) -> list[attempt.Attempt]:
    clock = attempt.Clock(options.time_limit, options.hang_after, options.preempt_after)
    attempts: list[attempt.Attempt] = []
    while not attempts or attempts[-1].ending == "preempted":
        tasks = cluster.tasks(spec)
        verb = "restarting" if attempts else "starting"
        program = (spec.primary.trainer.entry or spec.primary.words[:1])[-1]
        _say(f"{verb} {program} as {some([task.name for task in tasks])}")
        attempts.append(attempt.run(tasks, stage, cloud, scratch / f"attempt-{len(attempts) + 1}", clock))
        clock = dataclasses.replace(clock, preempt_after=None)
    return attempts
