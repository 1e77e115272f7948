"""What a released version stored still opens. Only public names and commands are used, as a user's program would."""

import gzip
import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import requests

import mlshim
from mlshim.testing import LocalCloud

SAMPLES = Path(__file__).parent / "d30ca66"
KINDS = {"exception", "thread-exception", "exit", "signal", "out-of-memory", "hang", "preempted"}


def explain(job_dir):
    done = subprocess.run([sys.executable, "-m", "mlshim", "explain", job_dir], capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
    return done.stdout


def missing(text, shown):
    return [line for line in text.splitlines() if line.strip() not in shown]


@pytest.fixture(scope="module")
def explained():
    shown = explain(SAMPLES / "job")
    assert "Could not read" not in shown
    return shown


def test_a_report_of_each_kind_is_shown_whole(explained):
    reports = sorted(SAMPLES.glob("job/mlshim/*.report.json"))
    assert {json.loads(path.read_bytes())["kind"] for path in reports} == KINDS
    for path in reports:
        assert missing(path.with_suffix(".txt").read_text(encoding="utf-8"), explained) == []


def test_a_saved_log_is_shown_whole(explained):
    lines = [line for path in SAMPLES.glob("job/mlshim/*.log.jsonl") for line in path.read_bytes().splitlines()]
    assert len(lines) == 5
    for line in lines:
        assert missing(json.loads(line)["jsonPayload"]["message"], explained) == []
    assert "WARNING größe: 3 × 4" in explained


def test_a_missing_field_takes_its_default_and_a_later_version_is_named(tmp_path):
    (path,) = SAMPLES.glob("job/mlshim/worker-replica-2.*.report.json")
    whole = json.loads(path.read_bytes())
    least = {name: whole[name] for name in ("version", "kind", "summary", "time", "task", "name")}
    files = {
        path.name: {**least, "field_of_a_later_release": 1},
        "timeless.report.json": {name: value for name, value in least.items() if name != "time"},
        "later.report.json": {"version": 99},
        "later.log.jsonl": {"version": 99},
    }
    (tmp_path / "mlshim").mkdir()
    for name, fields in files.items():
        (tmp_path / "mlshim" / name).write_text(json.dumps(fields) + "\n")
    shown = explain(tmp_path)
    assert "mlshim: The trainer exited with status 4\n" in shown and "2026-12-30 01:21:40 UTC" in shown
    assert "timeless.report.json: it is damaged" in shown
    for name in ("later.report.json", "later.log.jsonl"):
        assert f"{name}: it has version 99, and this mlshim reads 1: upgrade mlshim" in shown


def test_a_local_clouds_root_opens_whole(tmp_path):
    with LocalCloud(root=shutil.copytree(SAMPLES / "cloud", tmp_path / "root")) as cloud, requests.Session() as session:
        session.trust_env = False

        def ask(path):
            return session.get(f"{cloud.url}/storage/v1/b/{path}").json()

        assert {url: cloud.get(url) for name in ("data", "kept", "held") for url in cloud.list(f"gs://{name}/")} == {
            "gs://data/a//ö #1.txt": b"odd name",
            "gs://data/both.csv": b"a,b\n1,2\n",
            "gs://data/empty/": b"",
            "gs://data/first.csv": b"a,b\n",
            "gs://data/second.csv": b"1,2\n",
            "gs://data/zipped.txt": cloud.get("gs://data/zipped.txt"),
            "gs://held/record": b"stays",
            "gs://kept/model": b"new",
        }
        assert gzip.decompress(cloud.get("gs://data/zipped.txt")) == b"unzipped"
        assert ask("data/o/zipped.txt")["contentEncoding"] == "gzip"
        assert ask("data/o/both.csv")["componentCount"] == 2
        first = ask("data/o/first.csv")
        assert (first["generation"], first["metadata"]) == ("1798593705413303", {"owner": "trainer"})
        assert (first["contentType"], first["cacheControl"]) == ("text/csv", "no-cache")
        assert ask("kept")["storageClass"] == "NEARLINE" and ask("kept")["versioning"] == {"enabled": True}
        assert len(ask("kept/o?versions=true")["items"]) == 2
        assert ask("held")["defaultEventBasedHold"] and ask("held/o/record")["eventBasedHold"]


def unpickled(name, kind, **fields):
    value = pickle.loads((SAMPLES / name).read_bytes())
    assert {field: getattr(value, field) for field in fields} == fields
    # These three read every field, so they fail if one that was added later has no default.
    assert value == kind(**fields) and hash(value) == hash(kind(**fields)) and repr(value) == repr(kind(**fields))
    return value


def test_a_pickled_job_loads():
    folders = {"dir": "gs://my-bucket/job/model/", "checkpoint_dir": "gs://my-bucket/job/checkpoints/"}
    task = {"role": "worker", "index": 1, "is_chief": False, "trial": "3"}
    unpickled("job.pickle", mlshim.Job, platform="vertex", id="123", project="456", **folders, **task)


def test_a_pickled_finding_loads():
    fields = {"check": "logging", "status": "fail", "detail": "the account lacks a role", "fix": "grant it"}
    finding = unpickled("finding.pickle", mlshim.Finding, **fields)
    assert not finding and str(finding) == "FAIL  logging: the account lacks a role\n      fix: grant it"
