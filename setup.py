"""The metadata is in pyproject.toml. This adds a .pth file, and serves gcloud, which runs `setup.py sdist`."""

from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

# Only beneath `mlshim run` is the variable set. A script's `export PYTHONPATH=src` would otherwise shut mlshim out.
PTH = 'import os, sys; "_MLSHIM_STARTUP" in os.environ and sys.path.insert(0, os.environ["_MLSHIM_STARTUP"])\n'


class BuildWithPth(build_py):
    def run(self):
        super().run()
        Path(self.build_lib).mkdir(parents=True, exist_ok=True)
        Path(self.build_lib, "mlshim-run.pth").write_text(PTH, encoding="ascii")


setup(cmdclass={"build_py": BuildWithPth})
