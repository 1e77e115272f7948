import json

import pytest

JOB = {"CLOUD_ML_JOB_ID": "123", "CLOUD_ML_PROJECT_ID": "456"}

SNAPSHOT = """
import argparse, glob, io, json, logging, multiprocessing.forkserver, os, pathlib, shutil, sys, tempfile, threading
import mlshim
mlshim.install, mlshim.uninstall

MODULES = {name: module for name, module in sys.modules.items() if not name.startswith(("mlshim", "__main__"))}

def snapshot():
    found = {"meta_path": tuple(sys.meta_path), "root": (logging.root.level, *logging.root.handlers)}
    for name, module in MODULES.items():
        for key, value in list(vars(module).items()):
            if callable(value):
                found[f"{name}.{key}"] = value
            if isinstance(value, type):
                found.update({f"{name}.{key}.{k}": v for k, v in vars(value).items() if hasattr(v, "__get__")})
    # The log shipper wraps these for as long as it is importing, on its own thread and in its own time.
    return {key: value for key, value in found.items() if not key.endswith(("._find_and_load", "._ModuleLock.acquire"))}

def changes(before):
    after = snapshot()
    return sorted(key for key in before.keys() | after.keys() if before.get(key) != after.get(key))
"""


def answer(done):
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("env", [{}, JOB], ids=["laptop", "job"])
def test_install_is_idempotent_and_uninstall_is_exact(run_python, local_cloud, env):
    source = """
mlshim.uninstall()
mlshim.install()
# Whatever is imported adds names of its own, so the log shipper's imports must be over.
logging.warning("delivered")
logging.shutdown()
mlshim.uninstall()
start = snapshot()
mlshim.install()
patched, once = changes(start), snapshot()
mlshim.install()
again = changes(once)
mlshim.uninstall()
print(json.dumps([patched, again, changes(start)]))
"""
    patched, again, left = answer(run_python(SNAPSHOT + source, env=env))
    assert "argparse.ArgumentParser.parse_args" in patched
    assert ("logging.StreamHandler.emit" in patched) == bool(env) and "root" not in patched
    assert again == left == []


def test_disable_makes_install_do_nothing(run_python):
    source = "start = snapshot(); mlshim.install(); print(json.dumps(changes(start)))"
    assert answer(run_python(SNAPSHOT + source, env={**JOB, "MLSHIM_DISABLE": "1"})) == []


def test_install_imports_no_library_in_order_to_patch_it(run_python):
    source = """
        import sys
        before = set(sys.modules)
        import mlshim
        mlshim.install()
        loaded = {name.partition(".")[0] for name in sys.modules.keys() - before}
        print(sorted(loaded - sys.stdlib_module_names - {"six"}), "multiprocessing" in loaded)
    """
    assert run_python(source).stdout == "['mlshim'] False\n"


def test_keywords_switch_reports_and_logs_in_a_job(run_python, local_cloud):
    source = """
        import json, logging, mlshim
        from mlshim._watch import arm
        seen = []
        def after(change, **keywords):
            change(**keywords)
            seen.append([arm.is_armed(), hasattr(logging.StreamHandler.emit, "__wrapped__")])
        after(arm.arm)
        after(mlshim.install, reports=False, logs=False)
        after(mlshim.install)
        after(mlshim.uninstall)
        after(arm.disarm)
        after(mlshim.install, logs=False)
        after(mlshim.uninstall)
        after(mlshim.setup_logging)
        after(mlshim.install, reports=False)
        after(mlshim.uninstall)
        print(json.dumps(seen))
    """
    states = ["".join("RL"[i] for i in (0, 1) if on[i]) for on in answer(run_python(source, env=JOB))]
    assert states == ["R", "", "RL", "R", "", "R", "", "L", "L", "L"]
