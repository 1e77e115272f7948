"""doctor's checks of this machine: memory, disk, and a job dir that is a local folder."""

from __future__ import annotations

import os
import re
import shutil
import tempfile

from mlshim._core import identity, proc
from mlshim._core.memory import Memory, size
from mlshim.findings import Finding

_LOW_MEMORY = 512 * 2**20  # About what importing a framework takes.
_LOW_DISK = 2**30


def check_memory() -> list[Finding]:
    sizes = dict(re.findall(r"^(MemTotal|MemAvailable): +(\d+) kB", proc.read("/proc/meminfo"), re.MULTILINE))
    if len(sizes) < 2:
        return [Finding("memory", "skip", "this system has no /proc/meminfo to say")]
    total, free = int(sizes["MemTotal"]) * 1024, int(sizes["MemAvailable"]) * 1024
    whose = "this machine's"
    container = Memory()
    if container.limit is not None and container.limit < total:
        total, whose = container.limit, "this container's"
        free = min(free, max(0, total - container.used()))
    detail = f"{size(free)} free of {whose} {size(total)}"
    if free < _LOW_MEMORY:
        return [Finding("memory", "warn", detail, "stop other programs, or use a machine type with more memory")]
    return [Finding("memory", "ok", detail)]


def check_disk() -> list[Finding]:
    """The temporary folder, where uploads, staged files and log journals wait."""
    fix = "free some space, point TMPDIR at a larger disk, or give the job a larger boot disk"
    try:
        folder = tempfile.gettempdir()
        _try_writing(folder)
        free = shutil.disk_usage(folder).free
    except OSError as exc:
        return [Finding("disk", "fail", f"no temporary file can be written: {exc}", fix)]
    detail = f"{size(free)} free in {folder}"
    return [Finding("disk", "warn", detail, fix) if free < _LOW_DISK else Finding("disk", "ok", detail)]


def check_folder(job_dir: str) -> Finding:
    path = nearest = os.path.abspath(job_dir)
    while not os.path.lexists(nearest) and nearest != os.path.dirname(nearest):
        nearest = os.path.dirname(nearest)  # The trainer will make the rest; we must leave nothing.
    try:
        os.listdir(nearest)
        _try_writing(nearest)
    except OSError as exc:
        detail = f"cannot use {job_dir}: {exc.strerror} ({nearest})"
        return Finding("job dir", "fail", detail, "choose a folder that you may write to, or a gs:// one")
    if identity.inside_job() and not path.startswith("/gcs/"):
        detail = f"{job_dir} is a local folder, which is lost with the machine unless it is a mounted volume"
        return Finding("job dir", "warn", detail, "use --job-dir gs://BUCKET/FOLDER")
    return Finding("job dir", "ok", f"{job_dir} is a local folder, and can be written")


def _try_writing(folder: str) -> None:
    with tempfile.NamedTemporaryFile(dir=folder, prefix="mlshim-doctor-") as file:
        file.write(b"mlshim doctor")  # A full disk still has room for an empty file.
        file.flush()
