"""Reads `gcloud ai custom-jobs create` and `gcloud ai hp-tuning-jobs create`."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mlshim._core.errors import UserError
from mlshim._jobspec import documents, gcloud
from mlshim._jobspec.documents import Section
from mlshim._jobspec.machines import Machine
from mlshim._jobspec.spec import JobSpec, LocalPackage, Pool, module_name, read_pools, role_at
from mlshim.findings import Finding

_SHARED = ("--config", "--display-name", "--region", "--labels", "--network", "--service-account", *gcloud.KMS_FLAGS)
FLAGS = (*_SHARED, "--worker-pool-spec", "--python-package-uris", "--args", "--command", "--persistent-resource-id")
TUNING_FLAGS = (*_SHARED, "--max-trial-count", "--parallel-trial-count", "--algorithm")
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
_TUNING_KEYS = (
    *("displayName", "studySpec", "trialJobSpec", "labels", "encryptionSpec"),
    *("maxTrialCount", "parallelTrialCount", "maxFailedTrialCount"),
)
_POOL_PARTS = {
    "pythonPackageSpec": ("executorImageUri", "packageUris", "pythonModule", "args", "env"),
    "containerSpec": ("imageUri", "command", "args", "env"),
    "machineSpec": ("machineType", "acceleratorType", "acceleratorCount", "tpuTopology", "reservationAffinity"),
    "diskSpec": ("bootDiskType", "bootDiskSizeGb"),
}
_POOL_KEYS = (*_POOL_PARTS, "replicaCount", "nfsMounts", "lustreMounts")


def read(words: Sequence[str]) -> tuple[JobSpec, list[Finding]]:
    """The job, and warnings about its command."""
    line, config = _read_line(words, FLAGS)
    if wrapper := next((key for key in config.spelled if documents.camel_case(key) == "jobSpec"), None):
        raise UserError(f"{config.name} has a key {wrapper}, and gcloud wants only what is under it: move that up")
    local = None
    # The flag replaces all of the file's pools, their args and env included.
    if specs := line.flags.get("--worker-pool-spec"):
        pools, local = _from_flags(specs, gcloud.split_list(line.last("--python-package-uris") or ""))
    else:
        pools = read_pools(config)
    if args := _args(line):
        pools = tuple(dataclasses.replace(pool, args=args) for pool in pools)
    if command := tuple(gcloud.split_list(line.last("--command") or "")):
        pools = tuple(
            dataclasses.replace(pool, command=command, module=None) if local or not pool.module else pool
            for pool in pools
        )
    job = JobSpec(
        line.last("--display-name") or "",
        pools,
        output=config.section("baseOutputDirectory").text("outputUriPrefix"),
        service_account=config.text("serviceAccount"),
        other=config.rest("workerPoolSpecs", "baseOutputDirectory", "serviceAccount"),
        local_package=local,
    )
    return _with_flags(job, line), [*line.warnings, *_unknown_keys(config)]


def read_tuning(words: Sequence[str]) -> tuple[JobSpec, list[Finding]]:
    line, config = _read_line(words, TUNING_FLAGS)
    if "trialJobSpec" not in config.values:
        raise UserError("a tuning job needs a --config with studySpec and trialJobSpec")
    _refuse_snake_case(dict.fromkeys(config.spelled), config.name)
    _refuse_snake_case(config.rest("labels"), config.name)
    job = JobSpec.from_body({**config.values, "displayName": line.last("--display-name")})
    unknown = [*config.unknown(_TUNING_KEYS), *_unknown_keys(config.section("trialJobSpec"))]
    return _with_flags(job, line), [*line.warnings, *unknown]


def _refuse_snake_case(value: Any, name: str) -> None:
    """This command checks the keys itself. `custom-jobs create` leaves them to the service, which takes both."""
    for key in value if isinstance(value, dict) else ():
        if (spelling := documents.camel_case(key)) != str(key):
            raise UserError(f"gcloud would refuse the key {key} in {name}: write {spelling}")
    for each in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        _refuse_snake_case(each, name)


def _read_line(words: Sequence[str], flags: Sequence[str]) -> tuple[gcloud.GcloudLine, Section]:
    line = gcloud.read_line(words, flags, SWITCHES)
    if line.positionals or line.passed is not None:
        raise UserError("`create` takes only flags: give the trainer's as --args=--epochs=3,--lr=0.1")
    if not line.last("--display-name"):
        raise UserError("gcloud would refuse this command: add --display-name")
    return line, documents.read_config(line.last("--config"))


def _with_flags(job: JobSpec, line: gcloud.GcloudLine) -> JobSpec:
    other = {"network": line.last("--network"), "persistentResourceId": line.last("--persistent-resource-id")}
    labels = (item.partition("=") for item in gcloud.split_list(line.last("--labels") or ""))
    return dataclasses.replace(
        job,
        region=line.last("--region"),
        project=line.last("--project"),
        service_account=line.last("--service-account") or job.service_account,
        labels={key: value for key, _, value in labels} or job.labels,
        kms_key=line.last("--kms-key") or job.kms_key,
        other={**job.other, **{key: value for key, value in other.items() if value}},
    )


def _unknown_keys(spec: Section) -> list[Finding]:
    found = spec.unknown(_KEYS)
    for pool in spec.sections("workerPoolSpecs")[:4]:
        found += pool.unknown(_POOL_KEYS)
        found += [each for part, keys in _POOL_PARTS.items() for each in pool.section(part).unknown(keys)]
    return found


def _args(line: gcloud.GcloudLine) -> tuple[str, ...]:
    args = [word for text in line.flags.get("--args", ()) for word in gcloud.split_list(text)]
    seen = set()
    for position, word in enumerate(args):
        if word in seen:
            raise UserError(
                f"gcloud refuses a word that comes twice in --args, as word {position + 1} does: "
                "join each value to its flag, as in --args=--epochs=3,--layers=3"
            )
        seen.add(word)
    return tuple(args)


def _from_flags(texts: Sequence[str], packages: list[str]) -> tuple[tuple[Pool, ...], LocalPackage | None]:
    pools: list[Pool] = []
    local = None
    for position, text in enumerate(texts):
        if not (spec := gcloud.split_dict("--worker-pool-spec", text, _SPEC_KEYS)):
            continue
        if "machine-type" not in spec:
            raise UserError("gcloud would refuse a --worker-pool-spec without machine-type")
        if local:
            code = pools[0]
        elif ("container-image-uri" in spec) == ("executor-image-uri" in spec):
            raise UserError("a --worker-pool-spec needs executor-image-uri or container-image-uri, and not both")
        elif "container-image-uri" in spec:
            if "python-module" in spec or "local-package-path" in spec:
                raise UserError("container-image-uri takes no python-module or local-package-path: use --command")
            code = Pool(image=spec["container-image-uri"])
        elif position == 0 and "local-package-path" in spec:
            if packages:
                raise UserError("gcloud takes local-package-path or --python-package-uris, not both")
            code, local = _local_package(spec)
        else:
            module = module_name(spec.get("python-module"), "python-module")
            code = Pool(image=spec["executor-image-uri"], module=module, packages=tuple(packages))
        accelerator = spec.get("accelerator-type")
        accelerators = documents.count(spec.get("accelerator-count", int(bool(accelerator))), "accelerator-count")
        machine = Machine(spec["machine-type"], accelerator, accelerators)
        if count := documents.count(spec.get("replica-count", 1), "replica-count") or int(position == 0):
            pools.append(dataclasses.replace(code, role=role_at(position), count=count, machine=machine))
    return tuple(pools), local


def _local_package(spec: dict[str, str]) -> tuple[Pool, LocalPackage]:
    def listed(key: str) -> list[str]:
        return gcloud.split_list(spec.get(key, ""), ";")

    root = Path(os.path.abspath(os.path.expanduser(spec["local-package-path"])))
    if ("script" in spec) == ("python-module" in spec):
        raise UserError("local-package-path needs python-module or script, and not both")
    script = spec.get("script", "")
    module = None if script else module_name(spec.get("python-module"), "python-module")
    main = script or str(module).replace(".", "/")
    folders = [os.path.normpath(folder) for folder in (os.path.dirname(main), *listed("extra-dirs"))]
    for folder in folders:
        if os.path.isabs(folder) or folder.split(os.sep)[0] == ".." or not os.path.isdir(root / folder):
            raise UserError(f"there is no folder {folder} inside local-package-path, {root}")
    pool = Pool(
        image=spec["executor-image-uri"],
        command=("python" if script.endswith(".py") else "/bin/bash", script) if script else (),
        module=module,
        packages=tuple(str(root / name) for name in listed("extra-packages")),
    )
    return pool, LocalPackage(root, tuple(folders), tuple(listed("requirements")))
