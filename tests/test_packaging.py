"""mlshim as users get it: a built wheel or a git URL, installed by pip, offline and far from the checkout."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from support import wheels

import mlshim

pytestmark = pytest.mark.slow

USE = """
import json, pathlib, sys
import mlshim
for name in mlshim.__all__:
    getattr(mlshim, name)
mlshim.install()
with mlshim.gfile_open("gs://my-bucket/hello.txt", "w") as file:
    file.write("hello")
folder = pathlib.Path(mlshim.__file__).parent
files = [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc"]
print(json.dumps({"folder": str(folder), "files": sorted(files)}))
"""


def run(*command, cwd):
    env = {name: value for name, value in os.environ.items() if not name.startswith(("PIP_", "PYTHONPATH", "GIT_"))}
    env.update(PIP_CONFIG_FILE=os.devnull, PIP_DISABLE_PIP_VERSION_CHECK="1", GIT_CONFIG_GLOBAL=os.devnull)
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    return wheels.build_mlshim(tmp_path_factory.mktemp("dist"))


@pytest.fixture(scope="module")
def house(wheel, tmp_path_factory):
    """Only what mlshim declares, and what builds it."""
    folder = tmp_path_factory.mktemp("wheels")
    wheels.repack_dependencies(folder, wheel)
    wheels.repack(folder, "setuptools")
    return folder


def from_git(folder):
    if not shutil.which("git"):
        pytest.skip("git is not installed")
    wheels.copy_checkout(folder)
    shutil.copy(wheels.CHECKOUT / ".gitignore", folder)  # A file that git ignores would never reach a user.
    run("git", "init", "--quiet", cwd=folder)
    run("git", "add", ".", cwd=folder)
    run("git", "-c", "user.name=Test", "-c", "user.email=test@example.invalid", "commit", "-qm", "Copy", cwd=folder)
    return f"git+{folder.as_uri()}"


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_an_installed_copy_works_outside_the_checkout(way, wheel, house, tmp_path, request):
    source = wheel if way == "wheel" else from_git(tmp_path / "source")
    environment, elsewhere = tmp_path / "environment", tmp_path / "elsewhere"
    elsewhere.mkdir()
    python = environment / "bin" / "python"
    run(sys.executable, "-m", "venv", "--without-pip", environment, cwd=elsewhere)
    offline = ("--no-index", "--find-links", house, "--no-compile", "--no-cache-dir")
    run(sys.executable, "-m", "pip", "--python", python, "install", *offline, source, cwd=elsewhere)

    command = environment / "bin" / "mlshim"
    assert run(command, "--version", cwd=elsewhere) == f"mlshim {mlshim.__version__}\n"
    assert "SIGABRT" in run(command, "explain", "250", cwd=elsewhere)
    assert "--bucket" in run(command, "rehearse", "--help", cwd=elsewhere)  # Without the `testing` extra, too.

    cloud = request.getfixturevalue("local_cloud")
    cloud.create_bucket("my-bucket")
    (elsewhere / "use.py").write_text(USE)
    installed = json.loads(run(command, "run", "use.py", cwd=elsewhere))
    assert cloud.get("gs://my-bucket/hello.txt") == b"hello"
    reads = f"PYTHONPATH=src {python} -c \"print(open('gs://my-bucket/hello.txt').read())\""
    assert run(command, "run", "sh", "-c", reads, cwd=elsewhere) == "hello\n"
    assert installed["folder"].startswith(str(environment))
    checkout = (wheel.parent / "checkout" if way == "wheel" else tmp_path / "source") / "mlshim"
    expected = [str(path.relative_to(checkout)) for path in checkout.rglob("*.py")]
    assert installed["files"] == sorted([*expected, "py.typed"])
