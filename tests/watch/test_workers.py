"""A loader's or a pool's worker that dies or sticks is named, with its own stack."""

import pytest
from support.trainers import IN_JOB, needs_proc

pytestmark = needs_proc

SOURCE = """\
import concurrent.futures as futures, ctypes, multiprocessing, os, threading, time, mlshim
def load(item):
    {fault}
def wait_until_seen():
    while "wait_until" not in open(f"{{os.environ['_MLSHIM_WORKERS']}}/{{os.getpid()}}.seen").read(): time.sleep(0.02)
class Data:
    def __len__(self): return 4
    def __getitem__(self, item): return load(item) if item == 1 else item
if __name__ == "__main__":
    mlshim.install(logs=False, profiling=False)
    {use}
"""
POOL = "pool = multiprocessing.get_context({!r}).Pool(2); mlshim.watchdog(abort_after=3); pool.map(load, [1])"
EXECUTOR = "futures.ProcessPoolExecutor(2, multiprocessing.get_context({!r})).submit(load, 1).result()"
LOADER = "import torch; mlshim.watchdog(abort_after=7); list(torch.utils.data.DataLoader(Data(), num_workers=2{}))"
JOBLIB = "import joblib; import train; joblib.Parallel(2)([joblib.delayed(train.load)(1)])"
SEGFAULT, STUCK = "ctypes.string_at(0)", "threading.Event().wait()"
KILLED = "wait_until_seen(); os.kill(os.getpid(), 9)"
HOLDS_GIL = "lock = ctypes.create_string_buffer(64); [ctypes.PyDLL(None).pthread_mutex_lock(lock) for _ in 'ab']"


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    "use, fault, words",
    [
        (EXECUTOR.format("fork"), SEGFAULT, "was killed by SIGSEGV"),
        (EXECUTOR.format("forkserver"), KILLED, "was killed by SIGKILL"),
        (EXECUTOR.format("spawn"), "1 / 0", "ZeroDivisionError"),
        slow(POOL.format("fork"), SEGFAULT, "was killed by SIGSEGV"),
        slow(POOL.format("spawn"), HOLDS_GIL, "is stuck in"),
        slow(JOBLIB, SEGFAULT, "was killed by SIGSEGV"),
        slow(LOADER.format(""), SEGFAULT, "was killed by SIGSEGV"),
        slow(LOADER.format(""), STUCK, "is stuck in load (train.py:3)"),
        slow(LOADER.format(", timeout=2"), STUCK, "is stuck in load (train.py:3)"),
        slow(LOADER.format(""), "{}['label']", "KeyError: 'label'"),
    ],
    ids=lambda value: value[-22:],
)
def test_the_worker_is_named_with_its_own_line(start, use, fault, words):
    if use.startswith("import"):
        pytest.importorskip(use.split()[1].rstrip(";"))
    trainer = start(SOURCE.format(use=use, fault=fault), env=IN_JOB)
    assert trainer.wait() == 1
    (report,) = [each for each in trainer.reports() if each["outcome"] == "ended"]
    assert words in report["headline"] and not report["echo"], trainer.stderr
    assert report["where"].startswith("train.py:5" if fault == KILLED else "train.py:3")
    assert "line 3, in load" in report["stacks"][0]["text"]
    if report["kind"] != "exception" or "killed" in words:
        assert "(pid " in report["headline"] and report["stacks"][0]["title"].startswith("Worker ")
    assert not list((trainer.folder / "tmp").glob("mlshim-workers-*"))


def test_a_worker_that_the_trainer_killed_is_not_blamed_for_a_later_error(start):
    use = "w = multiprocessing.Process(target=load, args=[1]); w.start(); time.sleep(0.5); w.kill(); w.join(); 1 / 0"
    trainer = start(SOURCE.format(use=use, fault=STUCK), run=True)
    assert trainer.wait() == 1 and trainer.report()["headline"] == "ZeroDivisionError: division by zero"


@pytest.mark.slow
def test_a_loader_whose_worker_is_only_slow_leaves_no_report(start):
    pytest.importorskip("torch")
    use = LOADER.format("").replace("abort_after=7", "warn_after=1")
    trainer = start(SOURCE.format(use=use, fault="return time.sleep(3) or 1"), run=True)
    assert (trainer.wait(), trainer.reports()) == (0, []), trainer.stderr
