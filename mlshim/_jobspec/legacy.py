"""Reads `gcloud ai-platform jobs submit training`, and its older spelling with `ml-engine`."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Sequence
from pathlib import Path

from mlshim._core.errors import UserError
from mlshim._jobspec import documents, gcloud
from mlshim._jobspec.spec import JobSpec, Legacy, Pool, Study, bucket_url, first_value, module_name
from mlshim.findings import Finding

FLAGS = (
    *("--package-path", "--packages", "--module-name", "--job-dir", "--staging-bucket", "--config", "--region"),
    *("--runtime-version", "--python-version", "--master-image-uri", "--use-chief-in-tf-config"),
    *("--scale-tier", "--worker-count", "--parameter-server-count"),
)
IDLE_FLAGS = (
    *("--labels", "--network", "--service-account", "--tpu-tf-version", *gcloud.KMS_FLAGS),
    *("--master-machine-type", "--master-accelerator"),
    *("--worker-machine-type", "--worker-accelerator", "--worker-image-uri"),
    *("--parameter-server-machine-type", "--parameter-server-accelerator", "--parameter-server-image-uri"),
)
SWITCHES = ("--async", "--stream-logs", "--enable-web-access")

_KEYS = (
    *("pythonModule", "args", "packageUris", "jobDir", "region", "runtimeVersion", "pythonVersion", "scaleTier"),
    *("hyperparameters", "useChiefInTfConfig", "masterType", "masterConfig"),
    *(f"{role}{part}" for role in ("worker", "parameterServer", "evaluator") for part in ("Count", "Type", "Config")),
    *("network", "serviceAccount", "scheduling", "encryptionConfig", "enableWebAccess"),
)
# Workers and parameter servers.
_TIERS = {"BASIC": (0, 0), "BASIC_GPU": (0, 0), "BASIC_TPU": (0, 0), "STANDARD_1": (4, 3), "PREMIUM_1": (19, 11)}


def read(words: Sequence[str]) -> tuple[JobSpec, list[Finding]]:
    """The job, and warnings about its command."""
    line = gcloud.read_line(words, (*FLAGS, *IDLE_FLAGS), SWITCHES)
    config = documents.read_config(line.last("--config"))
    spec = config.section("trainingInput")

    def setting(flag: str, key: str) -> str | None:
        return line.last(flag) or spec.text(key)

    name = _job_name(line.positionals)
    image = line.last("--master-image-uri") or spec.section("masterConfig").text("imageUri")
    module = setting("--module-name", "pythonModule")
    if module or not image:  # Otherwise it is a custom container.
        module = module_name(module, "--module-name")
    job_dir = bucket_url(setting("--job-dir", "jobDir"), "--job-dir")
    packages, package_path = gcloud.split_list(line.last("--packages") or ""), line.last("--package-path")
    packages.sort(key=lambda package: not package.startswith("gs://"))  # gcloud lists what it uploads last.
    if module and not packages and not package_path and not (packages := spec.texts("packageUris")):
        raise UserError("name the trainer's code with --package-path or --packages")
    uploads = package_path or not all(package.startswith("gs://") for package in packages)
    if uploads and not line.last("--job-dir") and not line.last("--staging-bucket"):
        raise UserError("gcloud would have nowhere to upload the package: add --job-dir or --staging-bucket")

    args = spec.texts("args") if line.passed is None else line.passed
    study = _study(spec.section("hyperparameters"))

    runtime = setting("--runtime-version", "runtimeVersion")
    if runtime and not re.fullmatch(r"\d+\.\d+", runtime):
        raise UserError(f"--runtime-version is {runtime!r}: give two numbers, such as 2.11")
    release = tuple(map(int, runtime.split("."))) if runtime else ()
    chief = (setting("--use-chief-in-tf-config", "useChiefInTfConfig") or "").lower() == "true" or release >= (2, 1)
    counts = {"chief" if chief else "master": 1, **_counts(line, spec)}
    python = setting("--python-version", "pythonVersion") or (
        ("3.7" if release >= (2, 1) else "2.7") if release else None
    )
    hardware = str([item for item in line.flags.items() if re.search("tier|machine|accelerator", item[0])])
    hardware += str([item for item in spec.values.items() if re.search("Tier|Type|Config", item[0])])
    pool = Pool(image=image, module=module, packages=tuple(packages), args=tuple(args))
    job = JobSpec(
        name,
        tuple(dataclasses.replace(pool, role=role, count=count) for role, count in counts.items() if count),
        setting("--region", "region"),
        line.last("--project"),
        job_dir,
        setting("--service-account", "serviceAccount"),
        study=study,
        legacy=Legacy(runtime, python, bool(re.search(r"(?i)[gt]pu|accelerator|_[kpv]\d+|a2-", hardware))),
        package_path=Path(os.path.abspath(os.path.expanduser(package_path))) if package_path else None,
    )
    return job, [*line.warnings, *config.unknown(("trainingInput", "labels", "jobId")), *spec.unknown(_KEYS)]


def _job_name(positionals: Sequence[str]) -> str:
    if not positionals:
        raise UserError("the job's name is missing after `submit training`. Is a shell variable unset?")
    if len(positionals) > 1:
        raise UserError("gcloud would refuse the words after the job's name: put the trainer's after a bare `--`")
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,127}", positionals[0]):
        raise UserError(
            f"the service would refuse the job's name {positionals[0]!r}: "
            "start it with a letter, and use only letters, digits and underscores"
        )
    return positionals[0]


def _counts(line: gcloud.GcloudLine, spec: documents.Section) -> dict[str, int]:
    tier = (line.last("--scale-tier") or spec.text("scaleTier") or "CUSTOM").upper().replace("-", "_")
    if tier in _TIERS:
        return dict(zip(("worker", "ps"), _TIERS[tier], strict=True))
    if tier != "CUSTOM":
        raise UserError(f"there is no scale tier {tier}: use CUSTOM or one of {', '.join(_TIERS)}")
    given = {
        "worker": line.last("--worker-count") or spec.text("workerCount"),
        "ps": line.last("--parameter-server-count") or spec.text("parameterServerCount"),
        "evaluator": spec.text("evaluatorCount"),
    }
    return {role: documents.count(value or 0, f"the {role} count") for role, value in given.items()}


def _study(tuning: documents.Section) -> Study | None:
    kinds = {
        "CATEGORICAL": ("categoricalValues", str),
        "DISCRETE": ("discreteValues", float),
        "INTEGER": ("minValue", int),
    }
    values = {}
    for parameter in tuning.sections("params"):
        if not (name := parameter.text("parameterName")):
            raise UserError(f"each of {parameter.name} needs a parameterName, a type, and its values or its minValue")
        key, convert = kinds.get(parameter.text("type") or "", ("minValue", float))
        values[name] = first_value(parameter.texts(key), convert, name)
    # This service also read metrics from TensorFlow's summaries, so none is demanded.
    return Study((), values) if tuning else None
