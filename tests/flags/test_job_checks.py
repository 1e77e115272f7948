"""The checks that `parse_args` and `install` start. Their own tests show what they find."""

import pytest

JOB = {"CLOUD_ML_JOB_ID": "123", "CLOUD_ML_PROJECT_ID": "456"}
COUNTING = """
import multiprocessing, mlshim
from mlshim._logs import delivery
from mlshim._profiling import check
delivery.start_self_test = lambda: print("logging", flush=True)
check.check_at_start = lambda: print("cupti", flush=True)
"""


@pytest.mark.parametrize(
    ("call", "env", "expected"),
    [
        ("mlshim.parse_args(); mlshim.parse_args()", JOB, "logging cupti"),
        ("mlshim.ArgumentParser().parse_known_args()", JOB, "logging cupti"),
        ("mlshim.install(); mlshim.parse_args()", JOB, "logging cupti"),
        ("mlshim.install(logs=False)", JOB, "cupti"),
        ("mlshim.parse_args()", {}, ""),
        ("mlshim.parse_args()", {**JOB, "MLSHIM_DISABLE": "1"}, ""),
        ("multiprocessing.get_context('fork').Process(target=mlshim.parse_args).start()", JOB, ""),
    ],
)
def test_checks_run_once_and_only_in_a_jobs_main_process(run_python, local_cloud, call, env, expected):
    done = run_python(COUNTING + call, env=env)
    assert (done.returncode, done.stdout.split()) == (0, expected.split()), done.stderr


def test_a_check_that_fails_costs_neither_the_parse_nor_the_other_check(run_python, local_cloud):
    source = "delivery.start_self_test = lambda: 1 / 0\nprint(mlshim.parse_args().job_dir)"
    done = run_python(COUNTING + source, "--job-dir", "out", env=JOB)
    assert done.stdout.split() == ["cupti", "out"]
    assert "self-test could not start" in done.stderr


def test_parsing_alone_sends_the_real_self_test(run_python, local_cloud):
    done = run_python("import mlshim; mlshim.parse_args()", env={**JOB, "CLOUD_ML_PROJECT_ID": local_cloud.project})
    assert done.returncode == 0, done.stderr
    assert any(request.op == "log" for request in local_cloud.requests)
