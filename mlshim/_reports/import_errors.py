"""Works out why an import that succeeds on a laptop failed in the job."""

from __future__ import annotations

import ast
import functools
import os
import re
import sys

_FRAME = re.compile(r'^[ |]*File "(?!<)(?P<file>[^"\n]+)", line \d+.*(?:\n[ |]{4,}(?P<source>\S.*))?', re.MULTILINE)
# Where the name to install is not the name to import.
_DISTRIBUTIONS = {
    "PIL": "Pillow",
    "absl": "absl-py",
    "bs4": "beautifulsoup4",
    "cv2": "opencv-python-headless",
    "dateutil": "python-dateutil",
    "dotenv": "python-dotenv",
    "google.protobuf": "protobuf",
    "googleapiclient": "google-api-python-client",
    "hypertune": "cloudml-hypertune",
    "pkg_resources": "setuptools",
    "skimage": "scikit-image",
    "sklearn": "scikit-learn",
    "yaml": "PyYAML",
}


def distribution_of(module: str) -> str:
    """The name to install, as far as it is known."""
    return _DISTRIBUTIONS.get(module, module)


def explain_missing(module: str, before: str) -> tuple[str, str]:
    """The cause and the fix for "No module named `module`", given the traceback that led up to it."""
    return explain_in_code(module, before) or _not_installed(module, before)


def explain_in_code(module: str, before: str) -> tuple[str, str] | None:
    """The same, but None where installing something could mend it."""
    file, source = _importer(module, before.rpartition("Traceback (most recent call last):")[2])
    top, folder = module.partition(".")[0], os.path.dirname(file)
    package = _package_of(folder) if file else ""
    if file and top == module and _holds(folder, module, other_than=file):
        return _sibling(module, os.path.basename(file), source, package)
    if module in _python2_modules():
        return f"{module} is a Python 2 module name", f"Import {' or '.join(_python2_modules()[module])} in its place."
    if module.startswith("tensorflow.contrib"):
        return "TensorFlow 2 has no tf.contrib", "Use the tf.keras or tf.compat.v1 equivalent of what it imports."
    if top in sys.stdlib_module_names:
        return f"this build of Python lacks {module}", "Do without it, or use an image whose Python has it."
    if top != module and top == package.partition(".")[0]:
        return (
            f"{module} was left out of the package that the job installed",
            "Give each of its folders an __init__.py, and use `packages=find_packages()` in setup.py.",
        )
    return None


def _not_installed(module: str, before: str) -> tuple[str, str]:
    file, source = _importer(module, before.rpartition("Traceback (most recent call last):")[2])
    top = module.partition(".")[0]
    name = _DISTRIBUTIONS.get(module) or (module.replace(".", "-") if top == "google" else None)
    if name is None and top != module:
        return (
            f"the installed {top} has no module {module}",
            f"If {top} is yours, add the missing folder to `packages` in setup.py. If not, pin the version of {top} "
            "that you develop with in requirements.txt or `install_requires`.",
        )
    if name is None and not os.path.isfile(file):  # Text from another machine: there is no telling which it is.
        own = f"If it is a file of yours beside the one that imports it, write `{_corrected(source, module, '.')}`."
    else:
        own = "If it is your own code, move it into the package."
    return (
        f"{module} is not installed where the job runs",
        f"Add {name or module!r} to `install_requires` in setup.py, or to requirements.txt. {own}",
    )


def _importer(module: str, traceback: str) -> tuple[str, str]:
    """The file and the line that asked for the module. Frames of import hooks, our log shipper's too, may follow."""
    frames = [(frame["file"], frame["source"] or "") for frame in _FRAME.finditer(traceback)]
    asks = re.compile(rf"\b(?:from|import) +(?:[\w. ]{{1,100}},){{0,20}} *{re.escape(module)}\b")
    return ([frame for frame in frames if asks.search(frame[1][:300])] or frames or [("", "")])[-1]


def _holds(folder: str, module: str, other_than: str) -> bool:
    path = os.path.join(folder, module)
    if os.path.isdir(path):
        return any(name.endswith(".py") for name in os.listdir(path))
    return os.path.isfile(f"{path}.py") and f"{path}.py" != other_than


def _package_of(folder: str) -> str:
    parts: list[str] = []
    while os.path.basename(folder) and os.path.isfile(os.path.join(folder, "__init__.py")):
        folder, name = os.path.split(folder)
        parts.insert(0, name)
    return ".".join(parts)


def _sibling(module: str, importer: str, source: str, package: str) -> tuple[str, str]:
    spellings = [f"`{_corrected(source, module, within)}`" for within in (package, ".") if within]
    return (
        f"{importer} imports its sibling {module} the Python 2 way",
        f"Write {' or '.join(spellings)}. The service runs `python -m`, which leaves the file's folder off sys.path.",
    )


def _corrected(source: str, module: str, package: str) -> str:
    prefix = package if package == "." else f"{package}."
    # Not by parsing: the first line of a bracketed import is all that a traceback may show.
    if found := re.match(rf"from\s+({re.escape(module)}\b[^#]*)", source):
        return f"from {prefix}{found[1].strip()}"
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except SyntaxError:
        nodes = []
    for alias in (alias for node in nodes if isinstance(node, ast.Import) for alias in node.names):
        if alias.name.partition(".")[0] == module:
            parent, _, last = alias.name.rpartition(".")
            return f"from {prefix + parent if parent else package} import {last}" + (
                f" as {alias.asname}" if alias.asname else ""
            )
    return f"from {package} import {module}"


@functools.cache
def _python2_modules() -> dict[str, list[str]]:
    """Old module names and their successors. On Python 3 six forgets the old names, so its source is read."""
    import inspect

    try:
        import six

        tree = ast.parse(inspect.getsource(six))
    except (ImportError, OSError):
        return {}
    moved: dict[str, list[str]] = {}
    for call in ast.walk(tree):
        if isinstance(call, ast.Call) and getattr(call.func, "id", "") in ("MovedModule", "MovedAttribute"):
            words = [arg.value if isinstance(arg, ast.Constant) else None for arg in call.args]
            old, new = words[1], words[2] if len(words) > 2 else words[0]
            if isinstance(old, str) and isinstance(new, str) and old not in sys.stdlib_module_names:
                if new not in moved.setdefault(old, []):
                    moved[old].append(new)
    return moved
