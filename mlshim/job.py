"""What the platform says about this process: its variables, and the flags that the service adds."""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from mlshim import _notices, settings

__all__ = ["Job", "current_job"]

_POOL_ROLES = {"workerpool0": "chief", "workerpool1": "worker", "workerpool2": "ps", "workerpool3": "evaluator"}
_ROLE_POOLS = {role: pool for pool, role in _POOL_ROLES.items()}
_LEVELS = {"DEBUG": 10, "INFO": 20, "WARN": 30, "WARNING": 30, "ERROR": 40, "CRITICAL": 50, "FATAL": 50}


@dataclass(frozen=True)
class Job:
    """The job that this process belongs to. On a laptop, `platform` is "local" and the process is the chief."""

    platform: Literal["local", "ai-platform", "vertex"]
    id: str | None
    project: str | None
    dir: str | None
    checkpoint_dir: str | None
    role: str
    """"chief", "worker", "ps" or "evaluator". The services' "master" and "workerpoolN" are translated."""
    index: int
    is_chief: bool
    """True in one process of the job, under torchrun and Lightning too."""
    trial: str | None


@dataclass(frozen=True)
class _Spec:
    """TF_CONFIG or CLUSTER_SPEC."""

    type: str | None
    index: int
    trial: str | None
    cluster: Mapping[str, Any]
    job: Mapping[str, Any] | None


def _variable(name: str) -> str | None:
    return os.environ.get(name, "").strip() or None


def _ignore(name: str, why: str) -> None:
    # The value stays out of the message: a job spec holds the trainer's flag values.
    _notices.warn_once(f"ignoring {name}: {why}")


def _whole_number(value: object, name: str) -> int | None:
    if value is None:
        return None
    if re.fullmatch(r"[0-9]{1,9}", str(value)):
        return int(str(value))
    _ignore(name, "it should be a whole number from 0 up")
    return None


def _object(value: object, name: str) -> Mapping[str, Any] | None:
    """A JSON object, which may still be text: Vertex sends the nested `job` as a string."""
    if value is None or value == "":
        return None
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            _ignore(name, "it is not valid JSON")
            return None
    if not isinstance(value, dict):
        _ignore(name, "it should be a JSON object")
        return None
    return value


def _spec(name: str) -> _Spec:
    whole = _object(_variable(name), name) or {}
    task = _object(whole.get("task"), f"{name}'s task") or {}
    kind, trial = task.get("type"), task.get("trial")
    if kind is not None and not isinstance(kind, str):
        _ignore(f"{name}'s task type", "it should be a string")
        kind = None
    return _Spec(
        type=kind or None,
        index=_whole_number(task.get("index"), f"{name}'s task index") or 0,
        trial=None if trial in (None, "") else str(trial),
        cluster=_object(whole.get("cluster"), f"{name}'s cluster") or {},
        job=_object(whole.get("job"), f"{name}'s job"),
    )


def _role(kind: str | None) -> str:
    return "chief" if kind in (None, "master") else _POOL_ROLES.get(str(kind), str(kind))


def _rank() -> int | None:
    """This process's rank under torchrun, whose processes all inherit one replica's CLUSTER_SPEC."""
    return _whole_number(_variable("RANK"), "RANK") if _variable("WORLD_SIZE") else None


def _unranked_local_rank() -> int:
    """LOCAL_RANK, where nothing else tells this process from the first on its machine. Otherwise 0.

    Lightning sets no RANK. If there is one, it is the machine's, which Vertex AI gives to each replica.
    """
    is_machines = (_variable("NODE_RANK") or _variable("CLUSTER_SPEC")) and not _variable("LOCAL_WORLD_SIZE")
    if _rank() is not None and not is_machines:
        return 0
    return _whole_number(_variable("LOCAL_RANK"), "LOCAL_RANK") or 0


def _platform(tf_config: _Spec) -> Literal["local", "ai-platform", "vertex"]:
    present = {name for name in settings.JOB_VARIABLES if _variable(name)}
    if any(not name.startswith("CLOUD_ML_") for name in present):
        return "vertex"
    # The legacy service's job IDs are names where Vertex's are numbers.
    if job_id := _variable("CLOUD_ML_JOB_ID"):
        return "vertex" if job_id.isdigit() else "ai-platform"
    # It also sets TF_CONFIG on every VM.
    if tf_config.job is not None and tf_config.type:
        return "ai-platform"
    return "vertex" if present else "local"


def current_job() -> Job:
    """Describe this process's job, from the environment and the command line."""
    tf_config, cluster_spec = _spec("TF_CONFIG"), _spec("CLUSTER_SPEC")
    spec = cluster_spec if cluster_spec.type else tf_config
    role, index, rank = _role(spec.type), spec.index, _rank()
    if rank is None:
        # In a cluster with no chief, TensorFlow gives the first worker that duty.
        has_chief = any(_role(kind) == "chief" for kind in spec.cluster)
        is_chief = index == 0 and (role == "chief" or (role == "worker" and bool(spec.cluster) and not has_chief))
        is_chief = is_chief and not _whole_number(_variable("NODE_RANK"), "NODE_RANK")
    else:
        is_chief = rank == 0
    local_rank = _unranked_local_rank()
    is_chief = is_chief and not local_rank
    if spec.type is None:
        role, index = "chief" if is_chief else "worker", local_rank or rank or 0
    platform = _platform(tf_config)
    job_name = (tf_config.job or {}).get("job_name")
    directory = job_dir()
    return Job(
        platform=platform,
        id=_variable("CLOUD_ML_JOB_ID") or (job_name if platform != "local" and isinstance(job_name, str) else None),
        project=_variable("CLOUD_ML_PROJECT_ID"),
        dir=directory,
        checkpoint_dir=_variable("AIP_CHECKPOINT_DIR") or (directory and f"{directory.rstrip('/')}/checkpoints/"),
        role=role,
        index=index,
        is_chief=is_chief,
        trial=_variable("CLOUD_ML_TRIAL_ID") or cluster_spec.trial or tf_config.trial,
    )


def inside_job() -> bool:
    return _platform(_spec("TF_CONFIG")) != "local"


def flag_value(name: str, argv: Sequence[str] | None = None) -> str | None:
    """The last value given to `--name` before any `--`, with dashes or underscores."""
    words = list(getattr(sys, "argv", [])[1:] if argv is None else argv)
    spellings = (f"--{name}", f"--{name.replace('-', '_')}")
    found = None
    for word, following in zip(words, [*words[1:], "--"], strict=False):
        if word == "--":
            break
        flag, equals, value = word.partition("=")
        if flag in spellings and (equals or not following.startswith("--")):
            found = value if equals else following
    return found or None


def job_dir(argv: Sequence[str] | None = None) -> str | None:
    return flag_value("job-dir", argv) or _variable("AIP_MODEL_DIR")


def log_level(text: str | None) -> int | None:
    """The `logging` level that a `--verbosity` value names, or None where it names none."""
    return _LEVELS.get((text or "").strip().upper())


def task_name() -> str:
    """This replica's name, spelled as its service spells it in logs."""
    cluster_spec, tf_config = _spec("CLUSTER_SPEC"), _spec("TF_CONFIG")
    if cluster_spec.type:
        return f"{_ROLE_POOLS.get(_role(cluster_spec.type), cluster_spec.type)}-{cluster_spec.index}"
    if tf_config.type:
        return f"{tf_config.type}-replica-{tf_config.index}"
    return "workerpool0-0" if _platform(tf_config) == "vertex" else "master-replica-0"


def attempt_name() -> str:
    """A file name for this task and attempt. Processes started from here on inherit the attempt."""
    rank = _rank()
    task = task_name() if rank is None else f"{task_name()}-rank{rank}"
    if local_rank := _unranked_local_rank():
        task += f"-local{local_rank}"
    return re.sub(r"[^\w.-]", "_", f"{task}.{settings.attempt()}")


def own_dir(directory: str | None = None) -> str | None:
    """Where mlshim keeps its own files for a job dir (by default, this job's), with no trailing slash."""
    directory = directory or job_dir()
    if directory is None:
        return None
    directory = directory.rstrip("/")
    # Vertex deploys everything under <base>/model/, and logs must not ship with a model.
    if directory.endswith("/model") and directory == (_variable("AIP_MODEL_DIR") or "").rstrip("/"):
        directory = directory.removesuffix("/model")
    return f"{directory}/mlshim"
