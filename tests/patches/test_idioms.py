"""Each idiom must see the same things, and leave the same files, in a bucket as in a local folder."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import idioms_stdlib
from support.idioms import IDIOMS

from mlshim.testing import LocalCloud

REMOTE = "gs://bucket/job"
FRAMEWORKS = {"torch", "tensorflow"}


def _missing(name):
    return [each for each in IDIOMS[name].needs if importlib.util.find_spec(each.partition(".")[0]) is None]


def _group(name):
    return next((each for each in IDIOMS[name].needs if each in FRAMEWORKS), "light")


def _cases():
    """`early` imports a library after install(), and `late` before it."""
    for order in ("early", "late"):
        for name in IDIOMS:
            if order == "early" or name not in idioms_stdlib.IDIOMS:
                marks = [pytest.mark.tensorflow] if _group(name) == "tensorflow" else []
                marks += [pytest.mark.slow] if order == "late" and _group(name) != "light" else []
                yield pytest.param(name, order, marks=marks, id=f"{name}-{order}")


@pytest.fixture(scope="module")
def outcome_of(tmp_path_factory, request):
    """Runs all the selected idioms of a group in one process, the first time that one of them is asked for."""
    selected = [item.callspec.params for item in request.session.items if "outcome_of" in item.fixturenames]
    outcomes = {}

    def run(name, order):
        names = [case["name"] for case in selected if case["order"] == order and _group(case["name"]) == _group(name)]
        names = [each for each in names if not _missing(each)]
        work = tmp_path_factory.mktemp("idioms")
        with LocalCloud() as cloud:
            cloud.create_bucket("bucket")
            env = {**os.environ, **cloud.env, "PYTHONPATH": os.pathsep.join(map(str, Path(__file__).parents[1:3]))}
            command = [sys.executable, "-m", "support.idioms", work / "local", REMOTE, order, *names]
            done = subprocess.run(command, env=env, cwd=work, capture_output=True, text=True, timeout=280)
            assert done.returncode == 0, done.stderr
            assert "mlshim:" not in done.stderr and os.listdir(work) == ["local"]
            for each, seen in json.loads(done.stdout.splitlines()[-1]).items():
                top, folder = f"{REMOTE}/{each}/", work / "local" / each
                local = {
                    str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()
                }
                remote = {url[len(top) :]: cloud.get(url) for url in cloud.list(top) if not url.endswith("/")}
                outcomes[each, order] = (*seen, local, remote)

    def outcome(name, order):
        if (name, order) not in outcomes:
            run(name, order)
        return outcomes[name, order]

    return outcome


@pytest.mark.parametrize(("name", "order"), list(_cases()))
def test_an_idiom_does_in_a_bucket_what_it_does_on_a_disk(outcome_of, name, order):
    if missing := _missing(name):
        pytest.skip(f"{missing[0]} is not installed")
    on_disk, in_bucket, local_files, remote_files = outcome_of(name, order)
    assert "error" not in on_disk, on_disk["error"]
    assert "error" not in in_bucket, in_bucket["error"]
    assert in_bucket["saw"] == on_disk["saw"]
    assert remote_files.keys() == local_files.keys()
    if IDIOMS[name].same_bytes:
        assert remote_files == local_files
