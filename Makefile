# Every target does its own set-up, in virtual environments under this folder.
PYTHON ?= python3
# A name on PATH may be a pyenv shim for a version that is not switched on, so each candidate is tried.
find_python = $(shell for p in python$(1) $${PYENV_ROOT:-$$HOME/.pyenv}/versions/$(1).*/bin/python; do \
	$$p -c '' 2>/dev/null && echo $$p && break; done)
PYTHON_IMAGE ?= $(or $(call find_python,3.10),$(error Python 3.10 is not installed: install it, or set PYTHON_IMAGE))
PYTHON_NEWEST ?= $(or $(call find_python,3.14),.venv-python/bin/python)

BIN := .venv/bin
PIP := -m pip install --quiet
PYTEST := -m pytest -n 4 --dist worksteal
# The tests start hundreds of interpreters, and under PYTHONDONTWRITEBYTECODE each would compile mlshim again.
COMPILE := -m compileall -q mlshim

.PHONY: demo test test-slow test-image test-newest lint benchmarks

demo: .venv/.base
	$(BIN)/python examples/demo.py

test: .venv/.dev
	$(BIN)/python $(COMPILE)
	$(BIN)/python $(PYTEST) -m 'not slow'

test-slow: .venv/.libraries .venv-google/.ready
	$(BIN)/python $(COMPILE)
	$(BIN)/python $(PYTEST) -m slow

test-image test-newest: test-%: .venv-%/.ready
	.venv-$*/bin/python $(COMPILE)
	.venv-$*/bin/python $(PYTEST) -m 'not slow'
	test ! -d .venv-$*/upgraded || PYTHONPATH=$(CURDIR)/.venv-$*/upgraded .venv-$*/bin/python $(PYTEST) -m 'not slow' \
		tests/storage/test_errors.py tests/logs/test_selftest.py

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmarks: .venv/.benchmarks
	$(BIN)/python $(COMPILE)
	mkdir -p .cache
	$(BIN)/python benchmarks/storage.py
	PATH=$$PATH:$(CURDIR)/.venv-gcsfuse/bin $(BIN)/python benchmarks/mount.py --json .cache/mount.json
	$(BIN)/python benchmarks/chart.py .cache/mount.json docs/mount.svg
	$(BIN)/python benchmarks/million.py
	$(BIN)/python benchmarks/logs.py
	$(BIN)/python benchmarks/watch.py
	$(BIN)/python benchmarks/explain.py
	$(BIN)/python benchmarks/install.py
	$(BIN)/python benchmarks/soak.py

.venv/.base: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python $(PIP) -e '.[tensorflow,testing]' pandas
	touch $@

.venv/.dev: .venv/.base requirements/dev.txt requirements/test.txt
	$(BIN)/python $(PIP) -e '.[tensorflow,testing]' -r requirements/dev.txt
	touch $@

.venv/.libraries: .venv/.dev requirements/libraries.txt
	$(BIN)/python $(PIP) -r requirements/libraries.txt
	touch $@

.venv/.benchmarks: .venv/.dev requirements/benchmarks.txt
	$(BIN)/python $(PIP) -r requirements/benchmarks.txt
	command -v gcsfuse || micromamba create --quiet --yes --prefix $(CURDIR)/.venv-gcsfuse -c conda-forge gcsfuse
	touch $@

# One package at a time, as the service installs them: mlshim, and then a trainer with the documented pin. The diff
# fails if that changed more of the image than the manual says. The two packages that it does change are set aside in
# `upgraded` for some of the tests, and put back for the others, since `mlshim submit` leaves them as they are.
.venv-image/.ready: pyproject.toml requirements/image.txt requirements/test.txt
	$(PYTHON_IMAGE) -m venv --clear $(@D)
	$(@D)/bin/python $(PIP) -r requirements/image.txt
	$(@D)/bin/python -m pip freeze | grep -Ev '^(google-api-core|requests)==' > $(@D)/before.txt
	$(@D)/bin/python $(PIP) -e .
	$(@D)/bin/python $(PIP) protobuf==3.20.3 google-cloud-storage google-cloud-logging
	$(@D)/bin/python -m pip check
	$(@D)/bin/python -m pip freeze | grep -Fxf $(@D)/before.txt | diff $(@D)/before.txt -
	$(@D)/bin/python $(PIP) --target $(@D)/upgraded --no-deps \
		$$($(@D)/bin/python -m pip freeze | grep -E '^(google-api-core|requests)==')
	$(@D)/bin/python $(PIP) -e '.[testing]' -r requirements/test.txt -r requirements/image.txt
	touch $@

.venv-python/bin/python:
	@command -v micromamba >/dev/null || { echo "Install Python 3.14 or micromamba, or set PYTHON_NEWEST" >&2; exit 1; }
	micromamba create --quiet --yes --prefix $(CURDIR)/.venv-python -c conda-forge python=3.14

.venv-newest/.ready: pyproject.toml requirements/test.txt $(filter .venv-python/%,$(PYTHON_NEWEST))
	$(PYTHON_NEWEST) -m venv --clear $(@D)
	$(@D)/bin/python $(PIP) -e '.[testing]' -r requirements/test.txt
	touch $@

# Google's own clients of Vertex AI. Without micromamba, the tests use a gcloud on PATH, or skip.
.venv-google/.ready: pyproject.toml requirements/google.txt
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python $(PIP) -e '.[testing]' -r requirements/google.txt
	! command -v micromamba || micromamba create --quiet --yes --prefix $(CURDIR)/$(@D)/gcloud -c conda-forge google-cloud-sdk
	touch $@
