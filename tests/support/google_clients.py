"""Real gcloud and the real Vertex AI SDK, from `make .venv-google/.ready`.

Both can ignore a proxy, so they are only ever started in a network namespace that has nothing but loopback.
"""

import functools
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ENVIRONMENT = Path(sys.prefix).parent / ".venv-google"
_LOOPBACK_UP = """
import fcntl, os, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 0x1))  # SIOCSIFFLAGS, IFF_UP
os.execvp(sys.argv[1], sys.argv[1:])
"""
_ISOLATE = ("unshare", "--user", "--map-root-user", "--net", sys.executable, "-c", _LOOPBACK_UP)


@functools.cache
def _can_isolate():
    return bool(shutil.which("unshare")) and subprocess.run([*_ISOLATE, "true"], capture_output=True).returncode == 0


def isolated(*command):
    """The words that run `command` with only loopback. It has to start its own local cloud in there."""
    if not _can_isolate():
        pytest.skip("this system offers no network namespace")
    return [*_ISOLATE, *map(str, command)]


def gcloud():
    found = shutil.which("gcloud", path=ENVIRONMENT / "gcloud/bin") or shutil.which("gcloud")
    return found or pytest.skip("gcloud is not installed: run `make .venv-google/.ready`")


def sdk_python():
    """A Python with google-cloud-aiplatform, cloudml-hypertune and mlshim."""
    found = shutil.which("python", path=ENVIRONMENT / "bin")
    return found or pytest.skip("the Vertex AI SDK is not installed: run `make .venv-google/.ready`")
