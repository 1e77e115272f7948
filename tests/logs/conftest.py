import os
import subprocess
import sys
import textwrap

import pytest
from support.logs import JOB, JOB_DIR


@pytest.fixture
def scratch(tmp_path):
    """The temporary folder of the trainers that a test starts."""
    folder = tmp_path / "tmp"
    folder.mkdir()
    return folder


@pytest.fixture
def cloud(local_cloud):
    local_cloud.create_bucket("my-bucket")
    return local_cloud


@pytest.fixture
def run_job(cloud, run_python, scratch):
    def run(source, *args, env=None, status=0):
        done = run_python(source, "--job-dir", JOB_DIR, *args, env={**JOB, "TMPDIR": str(scratch), **(env or {})})
        assert done.returncode == status, done.stderr
        return done

    return run


@pytest.fixture
def run_supervised(cloud, tmp_path, scratch):
    """The same under `mlshim run`."""

    def run(source, *args, status=0):
        (tmp_path / "task.py").write_text(textwrap.dedent(source))
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("_MLSHIM_")}
        command = [sys.executable, "-m", "mlshim", "run", "task.py", "--job-dir", JOB_DIR, *args]
        env = inherited | JOB | {"TMPDIR": str(scratch)}
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=120)
        assert status is None or done.returncode == status, done.stderr
        return done

    return run


class Running:
    def __init__(self, folder, source, env):
        (folder / "script.py").write_text(textwrap.dedent(source))
        self._out, self._err = folder / "out", folder / "err"
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("_MLSHIM_")}
        command = [sys.executable, "script.py", "--job-dir", JOB_DIR]
        with self._out.open("w") as out, self._err.open("w") as err:
            self.process = subprocess.Popen(
                command, cwd=folder, env=inherited | env, stdin=subprocess.PIPE, stdout=out, stderr=err
            )

    stdout = property(lambda self: self._out.read_text())
    stderr = property(lambda self: self._err.read_text())

    def proceed(self):
        """Let the script past its next `input()`."""
        self.process.stdin.write(b"\n")
        self.process.stdin.flush()

    def finish(self):
        self.process.stdin.close()
        return self.process.wait(120)


@pytest.fixture
def start_job(cloud, tmp_path, scratch):
    started = []

    def start(source, env=None):
        folder = tmp_path / f"job{len(started)}"
        folder.mkdir()
        started.append(Running(folder, source, {**JOB, "TMPDIR": str(scratch), **(env or {})}))
        return started[-1]

    yield start
    for running in started:
        running.process.kill()
        running.finish()
