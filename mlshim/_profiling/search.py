"""Which CUPTI the installed TensorFlow wants, and which copies this machine has. Nothing is imported or loaded."""

from __future__ import annotations

import glob
import importlib.util
import os
import re
import site
import sys
from collections.abc import Iterator
from dataclasses import dataclass

DRIVER = "libcuda.so.1"
LOADER_CACHE = "/etc/ld.so.cache"
LOADER_FOLDERS = ("/lib64", "/usr/lib64", "/lib", "/usr/lib", "/usr/lib/*-linux-gnu")
TOOLKITS = ("/usr/local/cuda*", "/opt/cuda*")

_IN_TOOLKIT = ("extras/CUPTI/lib64", "lib64", "lib", "targets/*/lib")
_IN_SITE_PACKAGES = ("nvidia/cuda_cupti/lib", "nvidia/cu[0-9]*/lib")
# For an install without its C headers: the first TensorFlow release that wanted each CUPTI.
_CUPTI_SINCE = (((2, 15), "12"), ((2, 12), "11.8"), ((2, 8), "11.2"))


@dataclass(frozen=True)
class TensorFlow:
    folder: str
    release: tuple[int, int] | None
    has_cuda: bool
    cupti: str | None
    """The suffix of the soname that it loads, such as "12" or "11.8"; None where nothing tells."""


@dataclass(frozen=True)
class Library:
    path: str
    version: str | None
    """The suffix of the file's own soname, which a symbolic link cannot change."""
    on_path: bool
    """Whether TensorFlow looks in this folder unaided."""
    loaded: bool = False


def installed_tensorflow() -> TensorFlow | None:
    try:
        spec = importlib.util.find_spec("tensorflow")
    except (ImportError, ValueError):
        return None
    if spec is None or spec.origin is None:  # No origin: a mere folder of that name.
        return None
    folder = os.path.dirname(spec.origin)
    build_info = _read(f"{folder}/python/platform/build_info.py")
    header = _read(f"{folder}/include/third_party/gpus/cuda/cuda_config.h")
    has_cuda = not re.search(r"is_cuda_build\W+False", build_info)
    release = _release(folder)
    return TensorFlow(folder, release, has_cuda, _wanted(header, build_info, release))


def _release(folder: str) -> tuple[int, int] | None:
    for name in _matches(os.path.dirname(folder), "t*.dist-info"):
        if found := re.match(r"(?:tensorflow(?:_gpu)?|tf_nightly)-(\d+)\.(\d+)", os.path.basename(name)):
            return int(found[1]), int(found[2])
    return None


def _wanted(header: str, build_info: str, release: tuple[int, int] | None) -> str | None:
    if found := re.search(r'#define\s+TF_CUPTI_VERSION\s+"([\d.]+)"', header):
        return found[1]
    if found := re.search(r"cuda_version\W+(\d+)\.(\d+)", build_info):
        return found[1] if int(found[1]) >= 12 else f"{found[1]}.{found[2]}"
    return next((cupti for since, cupti in _CUPTI_SINCE if release and release >= since), None)


def driver() -> str | None:
    """The NVIDIA driver's library. Looking costs about a millisecond and runs none of the driver's code."""
    if sys.platform != "linux":
        return None
    folders = [*_path_at_start(), *_path_now(), *_loader_folders("libcuda")]
    paths = [*_mapped("libcuda"), *(os.path.join(folder, DRIVER) for folder in folders)]
    return next((path for path in paths if os.path.isfile(path)), None)


def libraries(tensorflow: TensorFlow) -> list[Library]:
    """Every libcupti, under each of its names: loaded ones, then in the loader's order, then those off its path."""
    # TensorFlow's own libraries have a run path into the pip folder beside them.
    beside = os.path.join(os.path.dirname(tensorflow.folder), _IN_SITE_PACKAGES[0])
    on_path = [os.path.realpath(folder) for folder in (*_path_at_start(), beside, *_loader_folders("libcupti"))]
    found = [Library(path, _version(path), os.path.dirname(path) in on_path, True) for path in _mapped("libcupti")]
    for folder in dict.fromkeys([*on_path, *map(os.path.realpath, _other_folders())]):
        paths = filter(os.path.isfile, _matches(folder, "libcupti.so*"))
        found += [Library(path, _version(path), folder in on_path) for path in paths]
    return found


def _other_folders() -> Iterator[str]:
    yield from _path_now()
    # pip's copy goes before a toolkit's: PyTorch links to it, and would be handed whichever we had preloaded.
    for folder in (*sys.path, site.getusersitepackages()):
        yield from _matches(str(folder) or os.curdir, *_IN_SITE_PACKAGES)
    named = [os.environ.get(name) for name in ("CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX")]
    for root in (*filter(None, named), sys.prefix, sys.base_prefix, *_expand(TOOLKITS)):
        yield from _matches(root, *_IN_TOOLKIT)


def _path_at_start() -> list[str]:
    """LD_LIBRARY_PATH as the loader read it, once, when this process began."""
    found = re.search(r"(?:\A|\0)LD_LIBRARY_PATH=([^\0]*)", _read("/proc/self/environ"))
    return _split(found[1] if found else "")


def _path_now() -> list[str]:
    return _split(os.environ.get("LD_LIBRARY_PATH", ""))


def _split(path: str) -> list[str]:
    return [folder for folder in re.split("[:;]", path) if folder]


def _loader_folders(stem: str) -> list[str]:
    # The cache keeps whole paths as C strings, so this needs no `ldconfig`, which slim images may lack.
    cached = [name for name in _read(LOADER_CACHE).split("\0") if name.startswith("/") and f"/{stem}.so" in name]
    return [*map(os.path.dirname, cached), *_expand(LOADER_FOLDERS)]


def _mapped(stem: str) -> list[str]:
    paths = (line[line.index("/") :] for line in _read("/proc/self/maps").split("\n") if f"/{stem}.so" in line)
    return [path for path in dict.fromkeys(paths) if os.path.isfile(path)]


def _version(path: str) -> str | None:
    # The soname is among the dynamic strings near the start of the file.
    found = re.search(r"\0libcupti\.so\.([\d.]+)\0", _read(path, 1 << 20)) or re.search(r"\.so\.([\d.]+)$", path)
    return found[1] if found else None


def _matches(folder: str, *patterns: str) -> list[str]:
    return _expand(tuple(os.path.join(glob.escape(folder), pattern) for pattern in patterns))


def _expand(patterns: tuple[str, ...]) -> list[str]:
    return [path for pattern in patterns for path in sorted(glob.glob(pattern))]


def _read(path: str, limit: int = -1) -> str:
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.read(limit))
    except OSError:
        return ""


def counters_are_restricted() -> bool:
    """Whether the driver keeps its performance counters for administrators. Tracing seldom needs them."""
    return "RmProfilingAdminOnly: 1" in _read("/proc/driver/nvidia/params")
