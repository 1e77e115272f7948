"""`mlshim submit` up to the job's creation: what travels, what is checked, and what the service is sent."""

import io
import json
import os
import re
import tarfile
from pathlib import Path

import pytest

from mlshim._cli import submit_words
from mlshim._cli.main import main
from mlshim._core import settings
from mlshim._jobspec import folder, service
from mlshim._jobspec.spec import JobSpec

JOB = ("--region", "us-central1", "--job-dir", "gs://b/job", "--image", "python:3.12")
TOKEN = "hf_" + "aB3" * 12
DDP = "import torch\ntorch.distributed.init_process_group()\n"


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text, encoding="utf-8")


@pytest.fixture
def submit(local_cloud, tmp_path, monkeypatch, capsys):
    """Gives the status, stdout and stderr."""
    local_cloud.create_bucket("b")
    (tmp_path / "app").mkdir()
    monkeypatch.chdir(tmp_path / "app")
    monkeypatch.setattr(service, "_PAUSES", (0.0, 0.0))
    write({"train.py": "print('hello')\n"})

    def run(*words):
        try:
            status = main(["submit", *JOB, "--no-follow", *words])
        except SystemExit as stop:
            status = stop.code
        settings.set_tool(False)
        return status, *capsys.readouterr()

    return run


def sent(cloud):
    (url,) = cloud.list("gs://b/job/mlshim/code/")
    with tarfile.open(fileobj=io.BytesIO(cloud.get(url))) as tar:
        return {name.removeprefix("code/") for name in tar.getnames() if name.startswith("code/")}


def test_a_dry_run_prints_the_job_that_is_then_sent_and_sends_nothing(submit, local_cloud):
    options = "--machine g2-standard-24 --replicas 3 --disk 200 --spot --timeout 90m --env A=$(B) --name one".split()
    options += ["--service_account", "a@p.iam.gserviceaccount.com", "--secret", "HF_TOKEN=hf-token:2"]
    args = ["--dry-run", "", "a b,c", "--", "--help", "é\n'\"", "$(HOME)"]
    status, out, err = submit(*options, "--dry-run", "train.py", *args)
    assert (status, err, local_cloud.requests) == (0, "", [])
    body = json.loads(out)
    spec = body["jobSpec"]
    assert JobSpec.from_body(body).as_body() == body and body["displayName"] == "one"
    assert spec["scheduling"] == {"strategy": "SPOT", "timeout": "5400s"}
    assert spec["baseOutputDirectory"] == {"outputUriPrefix": "gs://b/job"}
    assert spec["serviceAccount"] == "a@p.iam.gserviceaccount.com"
    assert [pool["replicaCount"] for pool in spec["workerPoolSpecs"]] == ["1", "2"]
    for pool in spec["workerPoolSpecs"]:
        assert list(pool["machineSpec"].values()) == ["g2-standard-24", "NVIDIA_L4", 2]
        assert pool["diskSpec"] == {"bootDiskSizeGb": 200}
        assert pool["containerSpec"]["args"] == args
        assert pool["containerSpec"]["env"] == [{"name": "A", "value": "$$(B)"}]

    status, out, _ = submit(*options, "--project", "other", "train.py", *args)
    (job,) = local_cloud.jobs
    assert (status, out, job.project, job.body["jobSpec"]) == (0, f"{job.name}\n", "other", spec)


def test_ignored_files_and_credentials_stay_behind(submit, local_cloud, tmp_path):
    key = Path(os.environ["GOOGLE_APPLICATION_CREDENTIALS"]).read_text()
    kept = {"lib/a.py": "# BEGIN PRIVATE KEY-----\n", "lib/.gitignore": "*.tmp\n", "keep.log": "", "b.tmp": ""}
    kept |= {".gitignore": "*.log\ndata/\n", ".gcloudignore": "notes.md\n!keep.log\n!.env\n!sa.json\n"}
    ignored = {"x.log": "", "data/rows.csv": "", "notes.md": "", "lib/b.tmp": "", "outer.bin": "", "v/pyvenv.cfg": ""}
    secret = {".env": "A=1", "lib/.env.prod": "", "sa.json": key, "token": f"{TOKEN}\n", ".ssh/id": ""}
    secret["k.txt"] = json.loads(key)["private_key"]
    write({**kept, **ignored, **secret, "../.git/HEAD": "", "../.gitignore": "app/*.bin\n", "../far.txt": ""})
    Path("near.py").symlink_to("lib/a.py")
    Path("far.txt").symlink_to(tmp_path / "far.txt")
    status, _, err = submit("train.py", "--rows=data/rows.csv")
    assert status == 0 and sent(local_cloud) == {*kept, "train.py", "near.py"}
    assert "credentials stay on this machine: .env" in err
    assert "will not get data/rows.csv, which is named in .gitignore" in err and "will not get far.txt" in err


def test_the_same_files_are_stored_once_and_a_change_leaves_a_waiting_job_its_own(submit, local_cloud):
    for text in ("print(1)", "print(1)", "print(2)"):
        write({"train.py": text})
        assert submit("train.py")[0] == 0
    assert len(local_cloud.list("gs://b/job/mlshim/code/")) == 2 and len(local_cloud.jobs) == 3


def test_a_folder_past_the_limit_is_refused_with_what_fills_it(submit, local_cloud):
    write({"weights/w.bin": ""})
    os.truncate("weights/w.bin", folder.MOST_BYTES + 1)
    status, _, err = submit("train.py")
    assert status == 2 and "most of all in weights" in err and not local_cloud.requests


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("--region us-central train.py", "did you mean us-central1"),
        ("--accelerator NVIDIA_TESLA_T44 train.py", "did you mean NVIDIA_TESLA_T4"),
        ("--job-dir out train.py", "gs://my-bucket/job"),
        ("--job-dir gs://absent/job train.py", "cannot upload to gs://absent/job"),
        ("--epochs 3 train.py", "put the trainer's flags after its name"),
        ("--replica 2 train.py", "did you mean --replicas"),
        ("--timeout 12 train.py", "such as 90m"),
        ("--project a/b train.py", "not a project's id"),
        (f"--env HF_TOKEN={TOKEN} train.py", "Keep it in Secret Manager"),
        (f"--env X={TOKEN} train.py", "looks like a secret"),
        (f"--secret HF_TOKEN={TOKEN} train.py", "not its value"),
        ("--dry-run --rehearse train.py", "runs nothing"),
        ("--requirements ../r.txt train.py", "would not get ../r.txt"),
        ("", "name the trainer"),
        ("absent.py", "there is no file"),
        ("../outside.py", "is outside this folder"),
        ("-m trainer/task.py", "write trainer.task"),
        ("train.py \udce9", "is not UTF-8"),
    ],
)
def test_a_mistake_is_named_and_makes_no_job(submit, local_cloud, words, said):
    write({"../outside.py": ""})
    status, out, err = submit(*words.split())
    assert (status, out, local_cloud.jobs) == (2, "", []) and said in err and TOKEN not in err


@pytest.mark.parametrize(
    ("files", "words", "status", "said"),
    [
        (
            {"train.py": "import lib", "lib.py": "\nimport numpy"},
            "",
            1,
            "nothing installs numpy on python:3.12 (at lib.py:2)",
        ),
        ({"train.py": "import numpy"}, "--no-check", 0, ""),
        ({"train.py": "import numpy"}, "--image gcr.io/p/own", 0, "no requirement is known to bring numpy"),
        ({"train.py": "import numpy, PIL", "requirements.txt": "pandas\npillow>=1 # x"}, "", 0, ""),
        ({"train.py": "import numpy", "pyproject.toml": "[project]\ndependencies=['numpy']"}, "", 0, ""),
        ({"train.py": "import numpy", "requirements.txt": "not-on-this-machine"}, "", 0, "SKIP"),
        ({"train.py": "try:\n  import apex\nexcept ImportError: pass", "tool.py": "import x"}, "", 0, ""),
        ({"train.py": "def f():\n  import apex"}, "", 0, "WARN"),
        ({"train.py": "import own", "src/own.py": ""}, "", 0, ""),
        (
            {"train.py": "from data import rows", "data/rows.py": "", ".gitignore": "data"},
            "",
            1,
            "data/rows.py is named",
        ),
        ({"train.py": "print 'x'"}, "", 1, "cannot compile"),
        ({}, "--image python:3.9-slim", 1, "Python 3.10 or later"),
        ({"requirements.txt": "-e ../lib"}, "", 2, "would not get"),
    ],
)
def test_the_imports_are_checked_against_what_the_job_will_have(submit, local_cloud, files, words, status, said):
    write(files)
    ended, _, err = submit(*words.split(), "train.py")
    assert (ended, len(local_cloud.jobs)) == (status, int(not status)), err
    assert said in err if said else err.startswith("mlshim: uploading")


def test_a_script_in_a_folder_is_read_with_its_siblings(submit):
    write({"src/train.py": "import lib", "src/lib.py": "import numpy"})
    status, _, err = submit("./src/train.py")
    assert status == 1 and "(at src/lib.py:1)" in err


def test_a_module_that_is_nowhere_is_a_fault(submit):
    write({"trainer/task.py": ""})
    assert submit("-m", "trainer.task")[0] == 0
    status, _, err = submit("-m", "trainer.tsak")
    assert status == 2 and "trainer.tsak" in err


@pytest.mark.parametrize(
    ("source", "words", "processes"),
    [
        (DDP, "--machine g2-standard-8", None),
        (DDP, "--machine g2-standard-48", "4"),
        (DDP, "--machine n1-standard-8 --accelerator nvidia-tesla-t4:2", "2"),
        (DDP, "--replicas 2", "1"),
        (DDP, "--replicas 2 --no-torchrun", None),
        (DDP, "--torchrun", "1"),
        (DDP + "torch.multiprocessing.spawn(main)", "--machine g2-standard-48", None),
        ("import tensorflow", "--replicas 2", None),
    ],
)
def test_pytorch_on_several_gpus_or_machines_starts_under_torchrun(submit, source, words, processes):
    write({"train.py": "import model", "model.py": source, "unused.py": DDP})
    pool = json.loads(submit(*words.split(), "--dry-run", "train.py")[1])["jobSpec"]["workerPoolSpecs"][0]
    assert dict(word.partition("=")[::2] for word in pool["containerSpec"]["command"]).get("--torchrun") == processes


@pytest.mark.parametrize(
    ("fault", "jobs", "status"), [("lost_reply", 1, 0), (503, 1, 0), (500, 0, 2), ("cut", None, None)]
)
def test_a_lost_reply_never_makes_two_jobs(submit, local_cloud, fault, jobs, status):
    struck = local_cloud.inject(fault, op="job_create")
    ended, out, err = submit("train.py")
    assert struck.hits == 1 and len(local_cloud.jobs) <= 1
    assert jobs is None or (len(local_cloud.jobs), ended) == (jobs, status)
    assert out.strip() == local_cloud.jobs[0].name if ended == 0 else "gcloud ai custom-jobs list" in err


def test_a_job_that_cannot_be_looked_for_is_not_sent_again(submit, local_cloud):
    local_cloud.inject("lost_reply", op="job_create")
    local_cloud.deny("aiplatform.customJobs.list")
    status, _, err = submit("train.py")
    assert (status, len(local_cloud.jobs)) == (2, 1) and "Before you submit again" in err


def test_a_missing_role_is_named(submit, local_cloud):
    local_cloud.deny("aiplatform.*")
    status, _, err = submit("train.py")
    assert status == 2 and f"give {local_cloud.account} roles/aiplatform.user" in err


def test_the_manual_lists_every_option_and_its_command_is_taken(submit):
    manual = (Path(__file__).parents[2] / "docs/submitting.md").read_text()
    options = set(submit_words.parser()._option_string_actions) - {"-h", "--help"}
    assert options - set(re.findall(r"`(--[\w-]+)", manual)) == set()
    command = re.search(r"^mlshim submit (.*)", manual.replace("\\\n", ""), re.MULTILINE)[1]
    assert "NVIDIA_L4" in submit("--dry-run", *command.split())[1]


@pytest.mark.parametrize(("source", "warns"), [(DDP, False), ("import lightning", False), ("import torch", True)])
def test_ranks_that_would_each_do_all_the_work_get_a_warning(submit, source, warns):
    write({"train.py": source})
    status, _, err = submit("--image", "own", "--replicas", "2", "train.py")
    assert status == 0 and "under torchrun" in err and ("never seems to join a group" in err) == warns
