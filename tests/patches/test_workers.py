import json
import os
import subprocess
import sys

import pytest

# The flags are parsed at the top of the script too, which a spawned worker runs again.
TRAINER = """
import argparse, json, multiprocessing, os, sys

def flags(_=None):
    import argparse
    parser = argparse.ArgumentParser()
    parser.add_argument("--n", type=int)
    try:
        return parser.parse_args().n
    except SystemExit:
        return "refused"

at_import = flags()

def work(_):
    return [at_import, flags()]

def through(method):
    if method == "loky":
        import joblib
        return joblib.Parallel(n_jobs=2)([joblib.delayed(work)(0)])[0]
    with multiprocessing.get_context(method).Pool(1) as pool:
        return pool.apply(work, [0])
"""


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver", "loky"])
def test_install_under_the_main_guard_reaches_workers(run_python, method):
    if method == "loky":
        pytest.importorskip("joblib")
    main = f"if __name__ == '__main__':\n import mlshim; mlshim.install(); print(json.dumps(through({method!r})))"
    done = run_python(TRAINER + main, "--n", "2.0")
    # A forked worker, and loky's copy of `work`, have the value from before install().
    assert json.loads(done.stdout) == [2 if method in ("spawn", "forkserver") else "refused", 2], done.stderr


def test_mlshim_run_reaches_workers(tmp_path):
    (tmp_path / "trainer.py").write_text(TRAINER + "if __name__ == '__main__': print(json.dumps(through('spawn')))")
    command = [sys.executable, "-m", "mlshim", "run", "-m", "trainer", "--n", "2.0"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert (done.stdout, done.stderr) == ("[2, 2]\n", "")


def test_workers_follow_keywords_and_uninstall(run_python):
    main = """
if __name__ == "__main__":
    import mlshim
    seen = []
    for change in (mlshim.install, lambda: mlshim.install(flags=False), mlshim.install, mlshim.uninstall):
        change()
        seen.append(through("forkserver")[1])
    print(json.dumps(seen))
"""
    assert json.loads(run_python(TRAINER + main, "--n", "2.0").stdout) == [2, "refused", 2, "refused"]


def test_a_workers_workers_are_reached(run_python):
    main = """
if __name__ == "__main__":
    import mlshim
    from concurrent.futures import ProcessPoolExecutor
    mlshim.install()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        print(json.dumps(pool.submit(through, "spawn").result()))
"""
    assert json.loads(run_python(TRAINER + main, "--n", "2.0").stdout) == [2, 2]


def test_the_images_sitecustomize_still_runs_and_other_subprocesses_are_untouched(run_python, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("import sys; sys.customized = True")
    source = """
        import multiprocessing, os, subprocess, sys
        QUESTION = "__import__('sys').customized, 'mlshim._install' in __import__('sys').modules"
        if __name__ == "__main__":
            import mlshim
            before = dict(os.environ)
            mlshim.install()
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(*pool.apply(eval, [QUESTION]), os.environ == before, flush=True)
            subprocess.run([sys.executable, "-c", f"print({QUESTION})"])
    """
    path = os.pathsep.join(filter(None, [str(tmp_path / "site"), os.environ.get("PYTHONPATH")]))
    done = run_python(source, env={"PYTHONPATH": path})
    assert done.stdout == "True True True\nTrue False\n", done.stderr


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_work_left_while_a_worker_imports_the_trainer_is_finished_when_it_ends(run_python, method):
    source = f"""
        import multiprocessing
        if __name__ == "__main__":
            worker = multiprocessing.get_context({method!r}).Process(target=divmod, args=(1, 0))
            import mlshim
            mlshim.install()
            worker.start()
            worker.join()
        else:
            from mlshim._core import lifecycle
            lifecycle.on_ending(lifecycle.Phase.FILES, lambda how: print(how.kind, flush=True))
    """
    assert run_python(source).stdout == "error\n"
