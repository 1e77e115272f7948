"""The story: FULL_TRACE is switched on, and the job "exited with a non-zero status of 250".

TensorFlow is real. The GPU driver, and a CUPTI that aborts when it is used, are stand-ins.
"""

import json
import subprocess
import sys

import pytest
from support import cuda
from support.trainers import besides_figures

pytestmark = pytest.mark.tensorflow

# The service's launcher hands its child's negative status to sys.exit, which is how SIGABRT becomes 250.
LAUNCHER = "import subprocess, sys; sys.exit(subprocess.call([sys.executable, *sys.argv[1:]]))"
AS_REPORTED = f"""
import argparse
parser = argparse.ArgumentParser()
parser.add_argument("--job-dir")
args = parser.parse_args()
{cuda.START_TENSORFLOW}
from tensorflow.python.client import timeline
metadata = tf.compat.v1.RunMetadata()
options = tf.compat.v1.RunOptions(trace_level=tf.compat.v1.RunOptions.FULL_TRACE)
print("pid", os.getpid(), flush=True)
sess.run(product, options=options, run_metadata=metadata)
with tf.io.gfile.GFile(args.job_dir + "/timeline.json", "w") as file:
    file.write(timeline.Timeline(metadata.step_stats).generate_chrome_trace_format())
"""


@pytest.fixture
def machine(tmp_path, local_cloud):
    local_cloud.create_bucket("b")
    made = cuda.Machine(tmp_path)
    cuda.cupti(made.lib, "aborts")
    return made


def submit(machine, source, *start, **env):
    (machine.root / "task.py").write_text(source)
    command = [sys.executable, "-c", LAUNCHER, *start, "-m", "task", "--job-dir", "gs://b/run"]
    env = machine.environ({"CLOUD_ML_JOB_ID": "1234", **env})
    return subprocess.run(command, env=env, cwd=machine.root, capture_output=True, text=True)


def has_timeline(cloud):
    events = json.loads(cloud.get("gs://b/run/timeline.json"))["traceEvents"]
    return any("MatMul" in event["name"] for event in events)


def test_without_mlshim_the_job_ends_with_status_250_and_nothing_saved(machine, local_cloud):
    done = submit(machine, AS_REPORTED)
    assert done.returncode == 250, done.stderr
    assert machine.subscriptions() == ["aborts"] and besides_figures(local_cloud, "gs://b/") == []


def test_under_mlshim_run_the_same_trainer_finishes_and_the_cause_is_given(machine, local_cloud):
    done = submit(machine, AS_REPORTED, "-m", "mlshim", "run")
    assert done.returncode == 0, done.stderr
    assert has_timeline(local_cloud)
    told = done.stdout + done.stderr + json.dumps(local_cloud.log_entries)
    assert "libcupti.so.12 crashes when used" in told and "pip install nvidia-cuda-cupti-cu12" in told


def test_with_only_parse_args_the_toolkits_good_copy_is_the_one_that_traces(machine, local_cloud):
    cuda.cupti(machine.root / "cuda/extras/CUPTI/lib64")
    source = AS_REPORTED.replace("args = parser.parse_args()", "import mlshim; args = mlshim.parse_args(parser)")
    done = submit(machine, source, CUDA_HOME=machine.root / "cuda")
    assert done.returncode == 0, done.stderr
    assert has_timeline(local_cloud)
    assert machine.subscriptions(int(done.stdout.partition("pid ")[2].split()[0])) == ["works"]
