"""Reads `gcloud ai custom-jobs create`."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path

from mlshim._core.errors import UserError
from mlshim._core.identity import ROLES
from mlshim._jobspec import gcloud
from mlshim._jobspec.legacy import custom_container
from mlshim._jobspec.submission import LocalPackage, Pool, Submission, limit

FLAGS = ("--worker-pool-spec", "--python-package-uris", "--args", "--config", "--display-name", "--region")
IDLE_FLAGS = ("--command", "--labels", "--network", "--service-account", "--persistent-resource-id", *gcloud.KMS_FLAGS)
SWITCHES = ("--enable-web-access", "--enable-dashboard-access")

_SPEC_KEYS = (
    *("replica-count", "machine-type", "accelerator-type", "accelerator-count"),
    *("executor-image-uri", "container-image-uri", "output-image-uri", "python-module"),
    *("local-package-path", "script", "requirements", "extra-packages", "extra-dirs"),
)
_KEYS = (
    *("workerPoolSpecs", "baseOutputDirectory", "scheduling", "serviceAccount", "network", "reservedIpRanges"),
    *("tensorboard", "enableWebAccess", "enableDashboardAccess", "experiment", "experimentRun", "models"),
    *("persistentResourceId", "protectedArtifactLocationId", "pscInterfaceConfig"),
)
_POOL_KEYS = ("pythonPackageSpec", "containerSpec", "replicaCount", "machineSpec", "diskSpec", "nfsMounts")
_PACKAGE_KEYS = ("executorImageUri", "packageUris", "pythonModule", "args", "env")


def read(words: Sequence[str]) -> Submission:
    line = gcloud.read_line(words, (*FLAGS, *IDLE_FLAGS), SWITCHES)
    if line.positionals or line.passed is not None:
        raise UserError("`custom-jobs create` takes only flags: give the trainer's as --args=--epochs=3,--lr=0.1")
    if not line.last("--display-name"):
        raise UserError("gcloud would refuse this command: add --display-name")
    config = gcloud.read_config(line.last("--config"))
    output = config.section("baseOutputDirectory").text("outputUriPrefix")
    submission = Submission(
        "vertex",
        line.last("--display-name") or "",
        pools=[],
        output=gcloud.bucket_url(output, "outputUriPrefix"),
        project=line.last("--project"),
        region=line.last("--region"),
        warnings=[*line.warnings, *config.unknown(_KEYS)],
    )
    # The flag replaces all of the file's pools, their args and env included.
    if specs := line.flags.get("--worker-pool-spec"):
        _from_flags(submission, specs, gcloud.split_list(line.last("--python-package-uris") or ""))
    else:
        _from_config(submission, config.sections("workerPoolSpecs"))
    if [(pool.role, pool.count) for pool in submission.pools[:1]] != [("chief", 1)]:
        raise UserError("the first --worker-pool-spec, or the first of workerPoolSpecs in --config, needs one replica")
    if not submission.local_package:
        if not submission.packages:
            raise UserError("name the trainer's code with --python-package-uris, or packageUris in --config")
        for package in submission.packages:
            gcloud.bucket_url(package, "a package's URI")
    if args := _args(line):
        submission.pools = [dataclasses.replace(pool, args=args) for pool in submission.pools]
    return submission


def _args(line: gcloud.Line) -> tuple[str, ...]:
    args = [word for text in line.flags.get("--args", ()) for word in gcloud.split_list(text)]
    for position, word in enumerate(args):
        if word in args[:position]:
            raise UserError(
                f"gcloud refuses a word that comes twice in --args, as word {position + 1} does: "
                "join each value to its flag, as in --args=--epochs=3,--layers=3"
            )
    return tuple(args)


def _role(position: int) -> str:
    if position >= len(ROLES):
        raise UserError("a job has at most four worker pools: primary, workers, parameter servers and evaluators")
    return ROLES[position]


def _add(submission: Submission, pool: Pool, image: str | None, packages: list[str]) -> None:
    if not submission.pools:
        submission.image, submission.packages = image, packages
    elif (image, packages) != (submission.image, submission.packages):
        submission.warnings.append(limit(f"the {pool.role} pool gets the first pool's image and packages, not its own"))
    if pool.count:
        submission.pools.append(pool)


def _from_flags(submission: Submission, texts: Sequence[str], packages: list[str]) -> None:
    for position, text in enumerate(texts):
        if not (spec := gcloud.split_dict("--worker-pool-spec", text, _SPEC_KEYS)):
            continue
        if "container-image-uri" in spec:
            raise custom_container()
        if "machine-type" not in spec:
            raise UserError("gcloud would refuse a --worker-pool-spec without machine-type")
        image: str | None
        if submission.local_package:
            entry, image = submission.pools[0].entry, submission.image
        elif not (image := spec.get("executor-image-uri")):
            raise UserError("gcloud would refuse a --worker-pool-spec without executor-image-uri")
        elif position == 0 and "local-package-path" in spec:
            if packages:
                raise UserError("gcloud takes local-package-path or --python-package-uris, not both")
            entry, submission.local_package, packages = _local_package(spec)
        else:
            entry = gcloud.module_entry(spec.get("python-module"), "python-module")
        count = gcloud.count(spec.get("replica-count", 1), "replica-count")
        _add(submission, Pool(_role(position), count or int(position == 0), entry), image, packages)


def _local_package(spec: dict[str, str]) -> tuple[tuple[str, ...], LocalPackage, list[str]]:
    def listed(key: str) -> list[str]:
        return gcloud.split_list(spec.get(key, ""), ";")

    root = Path(spec["local-package-path"]).expanduser().absolute()
    if ("script" in spec) == ("python-module" in spec):
        raise UserError("local-package-path needs python-module or script, and not both")
    entry = (spec["script"],) if "script" in spec else gcloud.module_entry(spec["python-module"], "python-module")
    script = spec.get("script") or spec["python-module"].replace(".", "/")
    folders = [os.path.normpath(folder) for folder in (os.path.dirname(script), *listed("extra-dirs"))]
    for folder in folders:
        if os.path.isabs(folder) or folder.split(os.sep)[0] == ".." or not (root / folder).is_dir():
            raise UserError(f"there is no folder {folder} inside local-package-path, {root}")
    package = LocalPackage(root, tuple(folders), tuple(listed("requirements")))
    return entry, package, [str(root / name) for name in listed("extra-packages")]


def _from_config(submission: Submission, specs: Sequence[gcloud.Section]) -> None:
    for position, spec in enumerate(specs):
        package = spec.section("pythonPackageSpec")
        submission.warnings += [*spec.unknown(_POOL_KEYS), *package.unknown(_PACKAGE_KEYS)]
        if spec.section("containerSpec"):
            raise custom_container()
        if not spec:
            continue
        pool = Pool(
            _role(position),
            gcloud.count(spec.text("replicaCount") or int(position == 0), "replicaCount"),
            gcloud.module_entry(package.text("pythonModule"), "pythonPackageSpec's pythonModule"),
            tuple(package.texts("args")),
            dict(_variable(each) for each in package.sections("env")),
        )
        _add(submission, pool, package.text("executorImageUri"), package.texts("packageUris"))


def _variable(entry: gcloud.Section) -> tuple[str, str]:
    name = entry.text("name")
    if not name or "=" in name:
        raise UserError(f"each entry of {entry.name} needs a `name` and a `value`")
    return name, entry.text("value") or ""
