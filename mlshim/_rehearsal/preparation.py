"""Builds and installs a job, and reads its code, ahead of the run."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import sys
import time
from pathlib import Path

import mlshim
from mlshim._jobspec import images, packages, pip_files, uv
from mlshim._jobspec.messages import SEND_THE_WHEEL, Stopped, limit
from mlshim._jobspec.spec import JobSpec
from mlshim._rehearsal import cluster, containers, environment, judge_code
from mlshim._rehearsal.attempt import Setup
from mlshim._rehearsal.buckets import SeededBuckets, locate_packages, words_of
from mlshim._rehearsal.code import Code, gather
from mlshim._rehearsal.containers import Container
from mlshim._rehearsal.environment import Environment
from mlshim._rehearsal.gcs_folder import MOUNT, GcsFolder
from mlshim._rehearsal.isolation import Enclosure
from mlshim._rehearsal.options import Options
from mlshim._rehearsal.relay import say
from mlshim.findings import Finding


def prepare(
    spec: JobSpec,
    container: Container | None,
    options: Options,
    buckets: SeededBuckets,
    enclosure: Enclosure,
    scratch: Path,
    findings: list[Finding],
) -> Setup:
    """What is found on the way goes into `findings`, which outlast a `Stopped`."""
    began = time.time()
    job = _Job(spec, container, options, locate_packages(spec, buckets.cloud, scratch), findings)
    try:
        made, code = job.install(scratch)
    except Stopped as stop:
        if stop.finding.status == "skip":
            with contextlib.suppress(Stopped):
                job.read_only(scratch / "bare")
        raise
    # Both can ignore a proxy, so only a namespace makes them safe to lend.
    if enclosure and not images.PLAIN_PYTHON.fullmatch(job.image.name or ""):
        environment.lend_cloud_tools(made)
    variables = cluster.cloud_variables(buckets.cloud)
    users = [Path.cwd(), code.source, *(source.folder for source in buckets.sources)]
    python = Path(made.python.path)
    ours = [] if made.image else [sys.prefix, *mlshim.__path__, *made.image_sites]
    jobs = [scratch, made.image, os.path.dirname(variables["GOOGLE_APPLICATION_CREDENTIALS"])]
    places = {
        "began": began,
        "job": [str(folder) for folder in jobs if folder],
        "python": [str(folder) for folder in (python.parents[1] / "lib", python.parent, *ours)],
        "users": [str(folder) for folder in users if folder],
    }
    # The folder costs a copy of every object, so only a job that speaks of it gets one.
    texts = [text.decode(errors="replace") for text in code.mentions(MOUNT.encode())]
    gcs = None
    if spec.service == "vertex" and (texts or MOUNT in words_of(spec)):
        buckets.add_named("\n".join(texts))
        gcs = GcsFolder(buckets, scratch / "gcs")
    return Setup(made, code, variables, places, enclosure, gcs)


def _add_to_image(made: Environment, names: list[str]) -> None:
    """In releases that change nothing which is there."""
    wanted = dataclasses.replace(pip_files.read_words(names, "the image"), constraints=made.pins())
    environment.install_wanted(made, "the image", wanted)


@dataclasses.dataclass
class _Job:
    spec: JobSpec
    container: Container | None
    options: Options
    files: list[Path | None]
    findings: list[Finding]

    def __post_init__(self) -> None:
        options = self.options
        other = options.image or (self.container.base if self.container else None)
        self.image = images.describe(self.spec, options.image_requirements, options.image_packages, other)
        given = options.image or options.image_requirements is not None or options.python
        self.as_the_image = bool(given or not self.container)
        self.python = uv.own_python()
        if self.as_the_image:
            self.python, substitute = environment.choose_python(self.image, options.python)
            self.findings += [*substitute, *self.image.notes]
        if self.as_the_image and not self.image.known:
            what = f"what {self.image.name} holds is unknown" if self.image.name else "no image is named"
            fix = "Say what it holds with --image, --image-package or --image-requirements."
            self.findings.append(limit(f"{what}, so the job got only Python and its own dependencies", fix))
        if self.container:
            self.findings += [*self.container.findings, *self._unchecked(self.container)]

    def _unchecked(self, container: Container) -> list[Finding]:
        unchecked = ["its Python and packages, since this environment stood in"] * (not self.as_the_image)
        unchecked += ["its other programs and libraries", *container.unchecked]
        detail = f"{self.spec.primary.image} itself did not run, so this is unchecked: {'; '.join(unchecked)}"
        fix = "Give its packages with --image-requirements, or its base with --image, to run among just those."
        return [limit(detail, None if self.as_the_image or self.options.folder else fix)]

    def _build(self, made: Environment, scratch: Path) -> list[packages.Package]:
        python, source = made.image / "bin/python" if made.image else made.executable, self.spec.package_path or Path()
        return [packages.inspect(file or packages.build_sdist(source, python, scratch)) for file in self.files]

    def _code(self, made: Environment, built: list[packages.Package], scratch: Path) -> Code:
        if not self.container or not (code := self.container.code):
            return gather(self.spec, made, built, scratch)
        in_place = () if self.as_the_image else containers.importable(code, self.container.installs)
        return dataclasses.replace(code, search=(*code.search, *in_place))

    def install(self, scratch: Path) -> tuple[Environment, Code]:
        began, spec, image = time.time(), self.spec, self.image
        layer, cached = environment.prepare_image(image, self.python, say) if self.as_the_image else (None, False)
        made = Environment(self.python, layer, scratch / "environment")
        say("building and installing the job")
        environment.make_job_layer(made)
        added = image.local if layer else self.options.image_packages
        installs = [("the image's packages", pip_files.read_words(added, "--image-package"))]
        for what, wanted in installs + (self.container.installs if self.container and layer else []):
            environment.install_wanted(made, what, wanted)
        built = self._build(made, scratch)
        job_python = image.python if layer and not self.options.python else None
        environment.install_job(made, built, spec.local_package, job_python)
        if spec.primary.module == "mlshim" and not made.provides("mlshim"):
            raise Stopped(Finding("install", "fail", "the job runs mlshim, which it does not install", SEND_THE_WHEEL))

        code = self._code(made, built, scratch)
        scanned = judge_code.scan(spec, made.executable, code, scratch)
        if layer and (listed := [image.listed[name] for name in sorted(scanned.missing & set(image.listed))]):
            try:
                _add_to_image(made, listed)
            except Stopped as stop:
                raise Stopped(
                    limit(stop.finding.cause, "Give versions that exist here with --image-package.")
                ) from None
            scanned = judge_code.scan(spec, made.executable, code, scratch)
        if layer and "gcsfs" in image.listed and made.provides("pandas") and not made.provides("gcsfs"):
            with contextlib.suppress(Stopped):  # pandas needs it only for gs://, which it may never be given.
                _add_to_image(made, [image.listed["gcsfs"]])
        environment.link_scripts(made)
        if layer:
            names = ", ".join(package.path.name for package in built) or "the trainer's files"
            onto = f"{'the cached' if cached else 'a new'} copy of {(image.name or 'a bare Python').rpartition('/')[2]}"
            self.findings.append(Finding("install", "ok", f"{names} on {onto}, in {time.time() - began:.1f} s"))
        self.findings += judge_code.versions(made)
        self.findings += judge_code.judged(scanned, spec, code, as_the_image=bool(layer))
        return made, dataclasses.replace(code, paths=scanned.paths)

    def read_only(self, scratch: Path) -> None:
        """Where the image or the dependencies cannot be had, the code's own faults still show."""
        scratch.mkdir()
        layer, _ = environment.prepare_image(images.Image(None, None), self.python, say)
        made = Environment(self.python, layer, scratch / "environment")
        environment.make_job_layer(made)
        built = self._build(made, scratch)
        environment.install_code_only(made, built)
        code = self._code(made, built, scratch)
        scanned = judge_code.scan(self.spec, made.executable, code, scratch)
        judged = judge_code.judged(scanned, self.spec, code, as_the_image=False)
        self.findings += [finding for finding in judged if finding.status != "skip"]
