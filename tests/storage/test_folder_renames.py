"""However a folder's rename is cut short, the next attempt finds the folder whole, under one name."""

import os
import signal
import subprocess
import sys

import pytest

from mlshim import fs

NAMES = [f"shard-{n}" for n in range(6)]
JOB = {"AIP_MODEL_DIR": "gs://bkt/model/"}
RESTARTS = {
    "parse_args": "import mlshim; mlshim.parse_args()",
    "install": "import mlshim; mlshim.install()",
    "fs": "from mlshim import fs; fs.exists('gs://bkt/x')",
}


@pytest.fixture
def cloud(local_cloud, tmp_path):
    local_cloud.create_bucket("bkt")
    (tmp_path / "tmp").mkdir()
    for name in NAMES:
        local_cloud.put(f"gs://bkt/tmp/{name}", name)
        (tmp_path / "tmp" / name).write_text(name)
    return local_cloud


def folder(cloud, name):
    return [cloud.get(url).decode() for url in cloud.list(f"gs://bkt/{name}/")]


def kill_renaming(cloud, tmp_path, source, op):
    code = f"from mlshim import fs; input(); fs.rename({source!r}, 'gs://bkt/ckpt')"
    with subprocess.Popen(
        [sys.executable, "-c", code], env=os.environ | JOB, cwd=tmp_path, stdin=subprocess.PIPE
    ) as job:
        cloud.inject(503, op=op, name="*shard-3", times=None)
        cloud.inject(job.kill, op=op, name="*shard-3", after=2)
        job.communicate(b"\n", timeout=120)
    cloud.clear_faults()
    assert job.returncode == -signal.SIGKILL


@pytest.mark.parametrize(
    ("source", "op", "restart"),
    [("gs://bkt/tmp", "copy", "parse_args"), ("gs://bkt/tmp", "delete", "fs"), ("tmp", "move", "install")],
)
def test_the_next_attempt_finishes_it_before_the_trainer_looks(source, op, restart, cloud, tmp_path, run_python):
    kill_renaming(cloud, tmp_path, source, op)
    assert op == "delete" or "shard-3" not in folder(cloud, "ckpt")
    done = run_python(RESTARTS[restart] + "; import os; os._exit(0)", env=JOB)
    assert folder(cloud, "ckpt") == NAMES and folder(cloud, "tmp") == ([] if source != "tmp" else NAMES)
    assert "finished the rename" in done.stderr
    assert not cloud.list("gs://bkt/mlshim/renames/") and not cloud.list("gs://bkt/.mlshim-parts/")


def test_an_upload_that_is_cut_short_shows_nothing(cloud, tmp_path):
    kill_renaming(cloud, tmp_path, "tmp", "write")
    assert fs.listdir("gs://bkt") == ["tmp"]


def test_finishing_replaces_nothing_that_was_written_since(cloud, tmp_path, run_python):
    kill_renaming(cloud, tmp_path, "gs://bkt/tmp", "copy")
    cloud.put("gs://bkt/ckpt/shard-3", "newer")
    cloud.put("gs://bkt/mlshim/renames/future.json", '{"version": 2}')
    cloud.put("gs://bkt/mlshim/renames/damaged.json", '{"version": 1}')
    done = run_python(RESTARTS["fs"], env=JOB)
    assert done.returncode == 0 and done.stderr.count("could not finish") == 3 and "Upgrade mlshim" in done.stderr
    assert cloud.get("gs://bkt/ckpt/shard-3") == b"newer" and folder(cloud, "tmp") == NAMES


@pytest.mark.parametrize(("local", "op"), [(False, "copy"), (True, "write"), (True, "move")])
def test_a_rename_that_fails_changes_nothing(local, op, cloud, tmp_path, monkeypatch):
    monkeypatch.setenv("AIP_MODEL_DIR", JOB["AIP_MODEL_DIR"])
    cloud.inject(403, op=(op, "copy"), name="*shard-3", times=None)
    with pytest.raises(PermissionError):
        fs.rename(tmp_path / "tmp" if local else "gs://bkt/tmp", "gs://bkt/ckpt")
    assert cloud.list("gs://bkt") == [f"gs://bkt/tmp/{name}" for name in NAMES]
    assert sorted(os.listdir(tmp_path / "tmp")) == NAMES
