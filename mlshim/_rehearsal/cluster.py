"""The replicas of a job, each with the command line and the variables that its service would give it."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import re
import socket
from collections.abc import Sequence
from dataclasses import dataclass

from mlshim._core import identity
from mlshim._jobspec.messages import limit
from mlshim._jobspec.spec import JobSpec, Legacy, Pool
from mlshim.findings import Finding
from mlshim.testing import LocalCloud

TRIAL = "1"
_MOST_OF_A_ROLE = 2
# Vertex AI gives a job and its project as numbers.
_VERTEX_JOB, _VERTEX_PROJECT = "1000000000000000001", "100000000001"


@dataclass(frozen=True)
class ReplicaPlan:
    name: str
    pool: Pool
    env: dict[str, str]


def as_started(spec: JobSpec) -> JobSpec:
    """With what the service adds: the first trial's flags and folder, and AI Platform's --job-dir."""
    output, added = spec.output, []
    if spec.study:
        output = output and f"{output.rstrip('/')}/{TRIAL}"
        added += [word for name, value in spec.study.parameters.items() for word in (f"--{name}", value)]
    if spec.legacy and output:
        added += ["--job-dir", output]
    pools = tuple(dataclasses.replace(pool, args=(*pool.args, *added)) for pool in spec.pools)
    return dataclasses.replace(spec, pools=pools, output=output)


def resize(pools: Sequence[Pool], workers: int | None) -> tuple[tuple[Pool, ...], list[Finding]]:
    """A cluster that fits on one machine, with `workers` beside the primary if that is given."""
    sized = {pool.role: dataclasses.replace(pool, count=min(pool.count, _MOST_OF_A_ROLE)) for pool in pools}
    if workers is not None:
        sized["worker"] = dataclasses.replace(sized.get("worker", pools[0]), role="worker", count=workers)
    cut = [
        f"{_MOST_OF_A_ROLE} of the {pool.count} {pool.role} replicas"
        for pool in pools
        if pool.count > _MOST_OF_A_ROLE and (pool.role != "worker" or workers is None)
    ]
    findings = [limit(f"only {' and '.join(cut)} run here", "--workers N sets the number of workers.")] if cut else []
    return tuple(pool for pool in sized.values() if pool.count), findings


def tasks(spec: JobSpec, submitted: JobSpec | None = None) -> list[ReplicaPlan]:
    """The primary comes first. `submitted` is the job before it was fitted to this machine."""
    size = sum(pool.count for pool in spec.pools)
    ports = iter(_free_ports(size + 1))
    addresses = {pool.role: [f"localhost:{next(ports)}" for _ in range(pool.count)] for pool in spec.pools}
    places = [(pool, index) for pool in spec.pools for index in range(pool.count)]
    if spec.legacy:
        plans = [_legacy_task(spec, addresses, *place) for place in places]
    else:
        plans = [_vertex_task(spec, (submitted or spec).as_body()["jobSpec"], addresses, *place) for place in places]
    master = {"MASTER_ADDR": "localhost", "MASTER_PORT": str(next(ports))}
    ranked = [plan for plan in plans if plan.pool.role not in ("ps", "evaluator")]
    for rank, plan in enumerate(ranked):
        plan.env.update(master, RANK=str(rank), WORLD_SIZE=str(len(ranked)))
    for plan in plans:
        plan.env.update({"CLOUD_ML_TRIAL_ID": TRIAL} if spec.study else {})
        if not _has_gpu(spec, plan.pool):
            plan.env["CUDA_VISIBLE_DEVICES"] = ""  # This machine's own would hide that the job has none.
        for name, value in plan.pool.env.items():
            plan.env[name] = _expanded(value, plan.env)
    return plans


def _has_gpu(spec: JobSpec, pool: Pool) -> bool:
    return bool(pool.machine.gpus) if pool.machine else not spec.legacy or spec.legacy.accelerated


def is_accelerated(spec: JobSpec, pool: Pool) -> bool:
    return _has_gpu(spec, pool) or bool(pool.machine and pool.machine.has_tpu)


def _expanded(value: str, earlier: dict[str, str]) -> str:
    """`$(NAME)` stands for an earlier variable, if there is one, and `$$` for `$`."""
    return re.sub(r"\$\$|\$\(([^()]*)\)", lambda at: "$" if at[1] is None else earlier.get(at[1], at[0]), value)


def _free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as held:
        return [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def _tf_config(addresses: dict[str, list[str]], task: dict[str, object], job: dict[str, object]) -> str:
    cluster = {role: hosts for role, hosts in addresses.items() if role != "evaluator"}
    return json.dumps({"cluster": cluster, "task": task, "job": job, "environment": "cloud"})


def _legacy_task(spec: JobSpec, addresses: dict[str, list[str]], pool: Pool, index: int) -> ReplicaPlan:
    task = {"type": pool.role, "index": index, **({"trial": TRIAL} if spec.study else {})}
    legacy = spec.legacy or Legacy()
    job = {
        "job_name": spec.name,
        "python_module": pool.module,
        "args": pool.args[:-2] if spec.output else pool.args,
        "job_dir": spec.output,
        "region": spec.region,
        "runtime_version": legacy.runtime,
        "python_version": legacy.python,
    }
    env = {
        "TF_CONFIG": _tf_config(addresses, task, {key: value for key, value in job.items() if value}),
        "CLOUD_ML_JOB_ID": spec.name,
        "CLOUD_ML_PROJECT_ID": spec.project or LocalCloud.project,
    }
    return ReplicaPlan(identity.task_name(pool.role, index, vertex=False), pool, env)


def _vertex_task(spec: JobSpec, job: object, addresses: dict[str, list[str]], pool: Pool, index: int) -> ReplicaPlan:
    names = {role: identity.pool_name(role) for role in addresses}
    cluster = {names[role]: hosts for role, hosts in addresses.items()}
    task = {"type": names[pool.role], "index": index, **({"trial": TRIAL} if spec.study else {})}
    env = {
        "CLUSTER_SPEC": json.dumps({"cluster": cluster, "task": task, "job": job, "environment": "cloud"}),
        "CLOUD_ML_JOB_ID": _VERTEX_JOB,
        "CLOUD_ML_PROJECT_ID": _VERTEX_PROJECT,
        "CLOUD_ML_REGION": spec.region or "us-central1",
    }
    if len(addresses) > 1:
        env["TF_CONFIG"] = _tf_config(addresses, {**task, "type": pool.role}, {})
    if spec.output:
        folders = {"AIP_MODEL_DIR": "model", "AIP_CHECKPOINT_DIR": "checkpoints", "AIP_TENSORBOARD_LOG_DIR": "logs"}
        env.update({name: f"{spec.output.rstrip('/')}/{folder}/" for name, folder in folders.items()})
    return ReplicaPlan(identity.task_name(pool.role, index, vertex=True), pool, env)


def cloud_variables(cloud: LocalCloud) -> dict[str, str]:
    """Clients use Google's host names, as in a job, and so take the routes that they would take there."""
    return {
        **cloud.gcloud_env,
        # On a cloud VM, the real metadata server would hand out that VM's credentials.
        **dict.fromkeys(
            ("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"), cloud.url.removeprefix("http://")
        ),
        "GOOGLE_CLOUD_DISABLE_GRPC": "true",  # The local cloud speaks REST only.
        # gcsfs, which pandas uses, ignores proxy variables.
        **dict.fromkeys(("FSSPEC_GS_ENDPOINT_URL", "FSSPEC_GCS_ENDPOINT_URL"), cloud.url),
        # Or it asks each bucket's kind over gRPC, and waits a minute for the answer.
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
    }
