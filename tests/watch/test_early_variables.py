"""What a trainer's first lines tell protobuf and gRPC, which a job loads before those lines run."""

import os
import sys

import pytest

from mlshim._install import early_variables

NAME = "PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION"
SETS = f"os.environ[{NAME!r}] = 'python'"


@pytest.mark.parametrize(
    ("source", "given", "seen"),
    [
        (f"import os, numpy\n{SETS}\nimport tensorflow", None, "python"),
        (SETS.removeprefix("os."), "upb", "python"),
        (f"os.environ.setdefault({NAME!r}, 'python')", None, "python"),
        (f"os.environ.setdefault({NAME!r}, 'python')", "upb", "upb"),
        (f"import tensorflow as tf\n{SETS}", None, None),
        (f"from google.cloud import storage\n{SETS}", None, None),
        (f"if old:\n    {SETS}", None, None),
        (f"# {SETS}", None, None),
        (f"child_env[{NAME!r}] = 'python'", None, None),
        (f"{SETS}\nprint 'Python 2'", None, None),
        (f"os.environ[{NAME!r}] = '\\0'", None, None),
    ],
)
def test_only_a_line_that_would_take_effect_is_read_ahead(tmp_path, monkeypatch, source, given, seen):
    (tmp_path / "train.py").write_text(source)
    monkeypatch.setattr(sys, "argv", [str(tmp_path / "train.py")])
    monkeypatch.setenv(NAME, given) if given else monkeypatch.delenv(NAME, raising=False)
    with early_variables.in_force():
        assert os.environ.get(NAME) == seen
    assert os.environ.get(NAME) == given


def test_a_job_gets_the_protobuf_that_its_package_asks_for(start):
    files = {
        "trainer/__init__.py": f"import os\nassert {NAME!r} not in os.environ\n{SETS}",
        "trainer/task.py": """
            from google.protobuf.internal import api_implementation
            with open("gs://b/kind", "w") as file:
                file.write(api_implementation.Type())
        """,
    }
    trainer = start("", run=True, cloud=True, files=files, command=["-m", "trainer.task"])
    assert trainer.wait() == 0 and not trainer.stderr, trainer.stderr
    assert trainer.cloud.get("gs://b/kind") == b"python"
