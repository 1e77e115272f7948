"""Each known cause, in the words of the real thing wherever that can be provoked here."""

import subprocess
import sys

import pytest
from support.trainers import IN_JOB

from mlshim._reports import causes
from mlshim._reports.causes import diagnose
from mlshim._reports.report import Report


@pytest.fixture
def output_of(tmp_path):
    """What a trainer that knows nothing of mlshim prints, run as the service runs it."""

    def run(source, *args, command=("-m", "trainer.task")):
        (tmp_path / "trainer" / "utils").mkdir(parents=True, exist_ok=True)
        for name in ("__init__.py", "model.py", "utils/io.py"):
            (tmp_path / "trainer" / name).touch()
        (tmp_path / "trainer" / "task.py").write_text(source)
        done = subprocess.run([sys.executable, *command, *args], cwd=tmp_path, capture_output=True, text=True)
        return done.stderr

    return run


PARSER = (
    "import argparse\np = argparse.ArgumentParser()\np.add_argument('--steps', type=int, required=True)\np.parse_args()"
)


@pytest.mark.parametrize(
    "source, args, name, words",
    [
        ("open('gs://b/data.txt')", (), "local-only-path", "mlshim.install()"),
        ("import pathlib\npathlib.Path('gs://b/x').resolve().read_text()", (), "local-only-path", "mlshim.staged"),
        ("import model", (), "missing-module", "`from trainer import model` or `from . import model`"),
        ("import os, model as m", (), "missing-module", "`from trainer import model as m`"),
        ("from model import Net, loss  # why", (), "missing-module", "`from trainer.model import Net, loss`"),
        ("import utils.io as uio", (), "missing-module", "`from trainer.utils import io as uio`"),
        ("import cPickle", (), "missing-module", "Python 2 module name Import pickle"),
        ("import urllib2", (), "missing-module", "urllib.request"),
        ("from StringIO import StringIO", (), "missing-module", "Import io"),
        ("import no_such_library", (), "missing-module", "'no_such_library' to `install_requires`"),
        ("import trainer.data", (), "missing-module", "find_packages()"),
        ("print 'loss'", (), "python2-code", "Python 2"),
        ("xrange(3)", (), "python2-code", "range"),
        (PARSER, ("--steps=1", "--job-dir", "gs://b/j"), "refused-flag", "refused --job-dir "),
        (PARSER, ("--steps=128.0",), "flag-value", "--steps"),
        (PARSER, (), "missing-flag", "requires --steps"),
        ("bytearray(2**60)", (), "memory-error", "smaller batch"),
    ],
)
def test_a_real_failure_gets_its_fix(output_of, source, args, name, words):
    (finding,) = diagnose(output_of(source, *args))
    assert finding.check == name and words in f"{finding.detail} {finding.fix}"


def test_a_sibling_is_recognised_while_the_log_shipper_has_imports_wrapped(output_of):
    output = output_of("from mlshim._logs import import_locks\nwith import_locks.guarded():\n    import model")
    assert "in find_and_load" in output and "`from trainer import model`" in diagnose(output)[0].fix


def test_a_wrong_way_of_starting_gets_its_fix(output_of):
    assert diagnose(output_of("from . import model", command=["trainer/task.py"]))[0].check == "relative-import"
    assert "trainer.tsak" in diagnose(output_of("", command=["-m", "trainer.tsak"]))[0].detail


@pytest.mark.parametrize(
    "library, call",
    [
        ("numpy", lambda np: np.load("gs://b/x.npy")),
        ("h5py", lambda h5py: h5py.File("gs://b/x.h5", "w")),
        ("PIL.Image", lambda image: image.open("gs://b/x.png")),
    ],
)
def test_libraries_that_know_only_local_files_are_recognised(library, call, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(OSError) as caught:
        call(pytest.importorskip(library))
    assert [finding.check for finding in diagnose(f"{caught.typename}: {caught.value}")] == ["local-only-path"]


def test_an_object_that_is_really_missing_is_not_blamed_on_local_only_code(start):
    trainer = start("import mlshim\nmlshim.gfile_open('gs://b/absent').read()", cloud=True)
    trainer.wait()
    assert trainer.report()["headline"].startswith("FileNotFoundError") and trainer.report()["known_cause"] is None


@pytest.mark.parametrize(
    "line, name, words",
    [
        ("FileNotFoundError: gs://b/x.csv not found.", "local-only-path", "gs://"),
        ("RuntimeError: Parent directory gs://b/out does not exist.", "local-only-path", "gs://"),
        ("UnimplementedError: File system scheme 'gs' not implemented (file: 'gs://b')", "no-gs-scheme", "staged"),
        ("ModuleNotFoundError: No module named 'sklearn'", "missing-module", "'scikit-learn'"),
        ("ModuleNotFoundError: No module named 'model'", "missing-module", "`from . import model`"),
        ("ModuleNotFoundError: No module named 'google.cloud.bigquery'", "missing-module", "google-cloud-bigquery"),
        ("ModuleNotFoundError: No module named 'tensorflow.contrib'", "missing-module", "tf.contrib"),
        ("AttributeError: module 'tensorflow' has no attribute 'Session'", "tensorflow1-code", "compat.v1"),
        ("TypeError: Descriptors cannot be created directly.", "protobuf", "protobuf==3.20.3"),
        ("AttributeError: 'MessageFactory' object has no attribute 'GetPrototype'", "protobuf", "Pin"),
        ("VersionError: Detected incompatible Protobuf Gencode/Runtime versions when loading x", "protobuf", "Pin"),
        ("FATAL Flags parsing error: Unknown command line flag 'job-dir'", "refused-flag", "--job-dir"),
        ("Error: No such option: --job-dir", "refused-flag", "--job-dir"),
        ("F tensorflow/core/platform/default/gpu/cupti_wrapper.cc:59] Check failed: f != nullptr", "cupti", "CUPTI"),
        ("E0000 00:00:1.5 7 cupti_error_manager.cc:194] cuptiSubscribe: error 999", "cupti", "run_options"),
        ("2024-01-01 10:00:00.1: F tensor_shape.cc:45] Check failed: size >= 0", "failed-check", "size >= 0"),
        ("ResourceExhaustedError: OOM when allocating tensor with shape[9]", "gpu-memory", "smaller batch"),
        ("OSError: [Errno 28] No space left on device", "disk-full", "boot disk"),
    ],
)
def test_a_quoted_failure_gets_its_fix(line, name, words):
    (finding,) = diagnose(f"epoch 1\n{line}\n")
    assert finding.check == name and words in f"{finding.detail} {finding.fix}"


@pytest.mark.parametrize(
    "line",
    [
        "saving to gs://b/model",
        "FileNotFoundError: [Errno 2] No such file or directory: 'logs:/x'",
        "I0000 00:00:1.5 7 cupti_tracer.cc:1] CUPTI activity buffer flushed",
        "F1 score: 0.93",
        "ValueError: {braces} in a message",
    ],
)
def test_ordinary_output_has_no_cause(line):
    assert diagnose(line) == []


def test_the_latest_cause_comes_first_and_a_crash_is_not_blamed_on_an_import():
    text = "TypeError: Descriptors cannot be created directly.\nModuleNotFoundError: No module named 'x'"
    assert [finding.check for finding in diagnose(text)] == ["missing-module", "protobuf"]
    causes.add_to(report := Report("signal", ""), text, fatal_signal=True)
    assert report.known_cause == "protobuf"


def test_the_cause_is_on_a_reports_first_line_and_a_handled_error_is_not_it(start):
    files = {"trainer/__init__.py": "", "trainer/model.py": "", "trainer/task.py": "import mlshim\nimport model"}
    sibling = start("", files=files, command=["-m", "trainer.task"], env=IN_JOB)
    handled = start("import mlshim\ntry: import cPickle\nexcept ImportError: 1 / 0", env=IN_JOB)
    refused = start("import sys\nsys.stderr.write('t: error: unrecognized arguments: --lr')\nsys.exit(2)", run=True)
    assert (sibling.wait(), handled.wait(), refused.wait()) == (1, 1, 2)
    first, second = sibling.report()["text"].splitlines()[:2]
    assert "the Python 2 way" in first and "`from trainer import model`" in second
    assert handled.report()["known_cause"] is None
    assert refused.report()["headline"].endswith("refused --lr")
