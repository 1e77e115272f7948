"""What the platform says about this process: its variables, and the flags that the service adds."""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from mlshim._core import notices, settings

_POOL_ROLES = {"workerpool0": "chief", "workerpool1": "worker", "workerpool2": "ps", "workerpool3": "evaluator"}
_ROLE_POOLS = {role: pool for pool, role in _POOL_ROLES.items()}
_LEVELS = {"DEBUG": 10, "INFO": 20, "WARN": 30, "WARNING": 30, "ERROR": 40, "CRITICAL": 50, "FATAL": 50}


@dataclass(frozen=True)
class _Spec:
    """TF_CONFIG or CLUSTER_SPEC."""

    type: str | None
    index: int
    trial: str | None
    cluster: Mapping[str, Any]
    job: Mapping[str, Any] | None


def variable(name: str) -> str | None:
    return os.environ.get(name, "").strip() or None


def _ignore(name: str, why: str) -> None:
    # The value stays out of the message: a job spec holds the trainer's flag values.
    notices.warn_once(f"ignoring {name}: {why}")


def whole_number(value: object, name: str) -> int | None:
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


def read_spec(name: str) -> _Spec:
    whole = _object(variable(name), name) or {}
    task = _object(whole.get("task"), f"{name}'s task") or {}
    kind, trial = task.get("type"), task.get("trial")
    if kind is not None and not isinstance(kind, str):
        _ignore(f"{name}'s task type", "it should be a string")
        kind = None
    return _Spec(
        type=kind or None,
        index=whole_number(task.get("index"), f"{name}'s task index") or 0,
        trial=None if trial in (None, "") else str(trial),
        cluster=_object(whole.get("cluster"), f"{name}'s cluster") or {},
        job=_object(whole.get("job"), f"{name}'s job"),
    )


def role_of(kind: str | None) -> str:
    return "chief" if kind in (None, "master") else _POOL_ROLES.get(str(kind), str(kind))


def global_rank() -> int | None:
    """This process's rank under torchrun, whose processes all inherit one replica's CLUSTER_SPEC."""
    return whole_number(variable("RANK"), "RANK") if variable("WORLD_SIZE") else None


def unranked_local_rank() -> int:
    """LOCAL_RANK, where nothing else tells this process from the first on its machine. Otherwise 0.

    Lightning sets no RANK. If there is one, it is the machine's, which Vertex AI gives to each replica.
    """
    is_machines = (variable("NODE_RANK") or variable("CLUSTER_SPEC")) and not variable("LOCAL_WORLD_SIZE")
    if global_rank() is not None and not is_machines:
        return 0
    return whole_number(variable("LOCAL_RANK"), "LOCAL_RANK") or 0


def platform_of(tf_config: _Spec) -> Literal["local", "ai-platform", "vertex"]:
    present = {name for name in settings.JOB_VARIABLES if variable(name)}
    if any(not name.startswith("CLOUD_ML_") for name in present):
        return "vertex"
    # The legacy service's job IDs are names where Vertex's are numbers.
    if job_id := variable("CLOUD_ML_JOB_ID"):
        return "vertex" if job_id.isdigit() else "ai-platform"
    # It also sets TF_CONFIG on every VM.
    if tf_config.job is not None and tf_config.type:
        return "ai-platform"
    return "vertex" if present else "local"


def inside_job() -> bool:
    return platform_of(read_spec("TF_CONFIG")) != "local"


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
    return flag_value("job-dir", argv) or variable("AIP_MODEL_DIR")


def log_level(text: str | None) -> int | None:
    """The `logging` level that a `--verbosity` value names, or None where it names none."""
    return _LEVELS.get((text or "").strip().upper())


def task_name() -> str:
    """This replica's name, spelled as its service spells it in logs."""
    cluster_spec, tf_config = read_spec("CLUSTER_SPEC"), read_spec("TF_CONFIG")
    if cluster_spec.type:
        return f"{_ROLE_POOLS.get(role_of(cluster_spec.type), cluster_spec.type)}-{cluster_spec.index}"
    if tf_config.type:
        return f"{tf_config.type}-replica-{tf_config.index}"
    return "workerpool0-0" if platform_of(tf_config) == "vertex" else "master-replica-0"


def attempt_name() -> str:
    """A file name for this task and attempt. Processes started from here on inherit the attempt."""
    rank = global_rank()
    task = task_name() if rank is None else f"{task_name()}-rank{rank}"
    if local_rank := unranked_local_rank():
        task += f"-local{local_rank}"
    return re.sub(r"[^\w.-]", "_", f"{task}.{settings.attempt()}")


def own_dir(directory: str | None = None) -> str | None:
    """Where mlshim keeps its own files for a job dir (by default, this job's), with no trailing slash."""
    directory = directory or job_dir()
    if directory is None:
        return None
    directory = directory.rstrip("/")
    # Vertex deploys everything under <base>/model/, and logs must not ship with a model.
    if directory.endswith("/model") and directory == (variable("AIP_MODEL_DIR") or "").rstrip("/"):
        directory = directory.removesuffix("/model")
    return f"{directory}/mlshim"
