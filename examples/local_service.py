"""A stand-in for Vertex AI's machines: it runs the container jobs that a local cloud has been sent.

Each replica is a process in an empty folder. The "image" is whichever Python environment is given.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator

from mlshim.testing import LocalCloud


@contextlib.contextmanager
def serving(cloud: LocalCloud, python: str = sys.executable, **variables: str) -> Iterator[None]:
    """Run each job as it comes, until the `with` block ends."""
    done = threading.Event()
    machine = {"PATH": os.pathsep.join([os.path.dirname(python), os.defpath]), **cloud.production_env, **variables}

    def serve() -> None:
        while not done.is_set():
            if job := cloud.take_job(0.1):
                with contextlib.ExitStack() as cleanup:
                    ending = _run(job, machine, done, cleanup)
                job.set_state(*ending)

    thread = threading.Thread(target=serve)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _expanded(text: str, env: dict[str, str]) -> str:
    """As Kubernetes treats a container's words and variables."""
    return re.sub(r"\$\$|\$\((\w+)\)", lambda found: env.get(found[1], found[0]) if found[1] else "$", text)


def _run(job, machine: dict[str, str], done: threading.Event, cleanup: contextlib.ExitStack) -> tuple[str, str | None]:
    spec = job.body["jobSpec"]
    pools = {f"workerpool{at}": pool for at, pool in enumerate(spec["workerPoolSpecs"])}
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = "{}:{}".format(*free.getsockname())
    cluster = {name: [address] * int(pool["replicaCount"]) for name, pool in pools.items()}
    job.set_state("RUNNING")
    replicas = {}
    for name, index in ((name, index) for name, hosts in cluster.items() for index in range(len(hosts))):
        container, home = pools[name]["containerSpec"], cleanup.enter_context(tempfile.TemporaryDirectory())
        env = {
            **machine,
            **dict.fromkeys(("HOME", "TMPDIR"), home),
            "CLOUD_ML_JOB_ID": job.id,
            "CLOUD_ML_PROJECT_ID": job.project,
            "CLUSTER_SPEC": json.dumps({"cluster": cluster, "task": {"type": name, "index": index}}),
            "AIP_MODEL_DIR": f"{spec['baseOutputDirectory']['outputUriPrefix']}/model/",
        }
        for each in container.get("env", ()):
            env[each["name"]] = _expanded(each["value"], env)
        words = [_expanded(word, env) for word in (*container["command"], *container.get("args", ()))]
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        process = cleanup.enter_context(subprocess.Popen(words, cwd=home, env=env, start_new_session=True, **pipes))
        replicas[task := f"{name}-{index}"] = process
        reader = threading.Thread(target=_ship, args=(job, task, process.stdout))
        reader.start()
        cleanup.callback(reader.join, 10)
        cleanup.callback(_kill, process)
    while not done.is_set() and job.state != "CANCELLING":
        for task, process in replicas.items():
            if status := process.poll():
                return "FAILED", f"The replica {task} exited with a non-zero status of {status % 256}."
        if replicas["workerpool0-0"].returncode == 0:
            return "SUCCEEDED", None
        time.sleep(0.05)
    return "CANCELLED", None


def _ship(job, task: str, output) -> None:
    for line in output:
        job.log(line.decode(errors="replace").rstrip("\n"), task=task)


def _kill(process: subprocess.Popen) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
