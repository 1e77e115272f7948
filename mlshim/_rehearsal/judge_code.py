"""Faults that show before the trainer starts: versions, imports, syntax, and files that the package lacks."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from mlshim._jobspec import uv
from mlshim._jobspec.messages import SEND_THE_WHEEL, limit, some
from mlshim._jobspec.spec import JobSpec
from mlshim._jobspec.versions import check_versions
from mlshim._rehearsal.code import Code, files_under
from mlshim._rehearsal.environment import Environment
from mlshim._reports.causes import diagnose
from mlshim._reports.import_errors import explain_missing
from mlshim.findings import Finding

# What makes pip choose releases of Google's libraries that accept a pinned protobuf.
_GOOGLE_LIBRARIES = ("google-cloud-storage", "google-cloud-logging")


def versions(environment: Environment) -> Iterator[Finding]:
    """The conflicts that the job's installation brought. An image's own are not the trainer's to mend."""
    version, image = environment.python.version, str(environment.image_site)
    before = {finding.detail for finding in check_versions([image], version)[1:]}
    summary, *conflicts = check_versions([str(environment.site), image], version)
    yield summary
    conflicts = [finding for finding in conflicts if finding.detail not in before]
    beside = ", ".join(f'"{name}"' for name in _GOOGLE_LIBRARIES if environment.provides(name))
    stranded = [each for each in conflicts if each.check == "protobuf" and each.status == "warn" and beside]
    for finding in conflicts:
        if finding.check == "protobuf" and finding.status == "fail" and beside:
            yield dataclasses.replace(finding, fix=f"{finding.fix}. List {beside} there too, so that they follow it")
        elif finding not in stranded:
            yield finding
    if stranded:
        detail = "\n".join(["the pinned protobuf is too old for these:", *(each.detail for each in stranded)])
        yield Finding("protobuf", "warn", detail, f"List {beside} beside the pin, so that pip picks releases that fit.")


def scan(spec: JobSpec, python: str | Path, code: Code, scratch: Path) -> tuple[list[Finding], dict[str, str]]:
    """What is wrong with the imports and the syntax, and the value of `Code.paths`."""
    entries = [pool.trainer.entry for pool in spec.pools if pool.trainer.entry]
    script_folders = [str((code.root / entry[0]).parent) for entry in entries if entry[0] != "-m"]
    request = {
        "root": str(code.root),
        "files": [file for file in code.files if file.endswith(".py")],
        "entries": entries,
        "path": [] if code.installed else script_folders or [str(code.root)],
    }
    (scratch / "scan.json").write_text(json.dumps(request), encoding="utf-8")
    try:
        # -I keeps our folder off the path, where its modules would pass for the trainer's dependencies.
        answer = uv.run_tool(python, "-IB", Path(__file__).with_name("scan.py"), "scan.json", cwd=scratch)
    except uv.Failed as failure:
        return [limit(f"the trainer's imports could not be checked ahead of the run:\n{failure}")], {}
    found = json.loads(answer.splitlines()[-1])
    return list(_judged(found["problems"], found["python"], code)), found["paths"]


def _judged(problems: list[dict[str, Any]], python: str, code: Code) -> Iterator[Finding]:
    said = set()
    for problem in sorted(problems, key=lambda problem: not problem["certain"]):
        check, cause, fix = _bad_syntax(problem, python) if "syntax" in problem else _bad_import(problem, code)
        status: Literal["fail", "warn"] = "fail" if problem["certain"] else "warn"
        place = f"{problem['file']}:{problem['line']}" + ("" if problem["certain"] else ", which may never run")
        if (key := (cause, "syntax" in problem and place)) not in said:
            said.add(key)
            yield Finding(check, status, f"{cause} (at {place})", fix)


def _bad_syntax(problem: dict[str, Any], python: str) -> tuple[str, str, str | None]:
    for known in diagnose(f"SyntaxError: {problem['syntax']}"):
        return known.check, known.detail, known.fix
    cause = f"Python {python} cannot compile `{problem['text'][:80]}`: {problem['syntax']}"
    return "syntax", cause, "Rewrite the line for the job's Python. It may be Python 2, or newer than the image's."


def _bad_import(problem: dict[str, Any], code: Code) -> tuple[str, str, str | None]:
    frame = f'  File "{code.root / problem["file"]}", line {problem["line"]}\n    {problem["text"]}\n'
    return "missing-module", *missing_module(problem["missing"], frame, code)


def on_laptop(module: str, code: Code) -> Path | None:
    """The file or folder of one of the user's own modules."""
    if not code.source:
        return None
    path = code.source.joinpath(*module.split("."))
    return path if path.with_suffix(".py").is_file() or any(path.glob("**/*.py")) else None


def missing_module(module: str, traceback: str, code: Code) -> tuple[str, str]:
    """As in a crash report, but the laptop's folder can be consulted."""
    if module == "mlshim":
        return "mlshim is not installed where the job runs", SEND_THE_WHEEL
    if not (path := on_laptop(module, code)):
        cause, fix = explain_missing(module, traceback)
        unlisted = "is not installed" in cause
        return cause, fix + " If the image has it, say so with --image-package." * unlisted
    cause = f"{module} was left out of the package that the job installed"
    if not code.installed:
        return cause, "Move it into the folder of the module that the job runs, or list its folder in extra-dirs."
    if "." not in module and not path.is_dir():
        return cause, f'Move it into the package, or add py_modules=["{module}"] to setup.py.'
    return cause, packaging_advice(code)


def packaging_advice(code: Code) -> str:
    advice = "Give each folder of code an __init__.py, and use `packages=find_packages()` in setup.py."
    if code.source and not (code.source / "setup.py").is_file():
        return f"{advice} There is no setup.py in {code.source}, and the one that gcloud invents takes no sub-package."
    return advice


def data_advice(file: str, code: Code) -> str:
    top, _, rest = file.partition("/")
    if not code.installed:
        return "Move it into the folder of the module that the job runs, or list its folder in extra-dirs."
    if top not in code.tops or not rest:
        return "Only files inside the package are installed. Move it there and list it in package_data in setup.py."
    return f'Add package_data={{"{top}": ["{rest}"]}} to setup.py, or keep the file in the bucket.'


def left_out(spec: JobSpec, code: Code) -> list[str]:
    """The files in the user's package folder that the job does not get."""
    if not (folder := spec.package_path):
        return []
    return [path for file in files_under(folder) if (path := f"{folder.name}/{file}") not in code.files]


def unused_left_out(spec: JobSpec, code: Code, reported: str) -> Iterator[Finding]:
    """Warnings for what this run did not miss, though a longer one might. `reported` is the other findings' text."""
    files = [file for file in left_out(spec, code) if file not in reported]
    modules = [file for file in files if file.endswith(".py") and "test" not in file]
    modules = [file for file in modules if f"{file.rpartition('/')[0].replace('/', '.')} was left out" not in reported]
    if modules:
        yield Finding("package", "warn", f"the package leaves out {some(modules)}", packaging_advice(code))
    sources = b"\n".join((code.root / file).read_bytes() for file in code.files if file.endswith(".py"))
    named = [file for file in files if not file.endswith(".py") and Path(file).name.encode(errors="replace") in sources]
    if named:
        detail = f"the package leaves out {some(named)}, which the code names"
        yield Finding("package", "warn", detail, data_advice(named[0], code))
