# `make demo` and `make test` set up .venv themselves. To use the Python that you already have, with Kernport
# installed in it, name it: `make test ENV_PYTHON=python`.
PYTHON ?= python3
TORCH ?= torch==2.13.0
TRITON ?= triton==3.6.0

ifdef ENV_PYTHON
RUN := $(ENV_PYTHON)
else
RUN := .venv/bin/python
READY := .venv/.ready
endif

PLUGINS := $(wildcard plugins/*)
EDITABLE_PLUGINS := $(PLUGINS:%=--editable %)
PYTEST := -m pytest -n auto --maxprocesses 12 --dist loadgroup
ASCEND := .venv/ascend

.PHONY: demo test test-slow test-timed memcheck test-outside test-oldest test-newest check-ascend format lint reference

demo: $(READY)
	$(RUN) examples/demo.py

test: $(READY)
	$(RUN) $(PYTEST) -m "not slow and not timed"

test-slow: $(READY)
	$(RUN) $(PYTEST) -m slow

# These need a GPU to themselves.
test-timed: $(READY)
	$(RUN) -m pytest -m timed

# Needs an NVIDIA GPU and the CUDA toolkit's compute-sanitizer.
memcheck: $(READY)
	$(RUN) tests/support/memcheck.py $(OP)

# The README, the tutorial, the examples, the last release's too, and each plugin's own tests: from built packages
# in an environment of their own.
test-outside: $(READY)
	$(RUN) -m pytest tests/outside

# Cambricon's and Ascend's Tritons are forks of 3.2, so their kernels and the portable ones must keep to that language.
test-oldest: .venv/oldest/.ready
	.venv/oldest/bin/python $(PYTEST) -m "quick or triton32"

test-newest: .venv/newest/.ready
	.venv/newest/bin/python $(PYTEST) -m quick

.venv/oldest/.ready: SWAP := triton==3.2.0
.venv/oldest/.ready .venv/newest/.ready: .venv/%/.ready: requirements-%.txt pyproject.toml $(PLUGINS:=/pyproject.toml)
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --requirement $< --editable . $(EDITABLE_PLUGINS) "hypothesis==6.179.*" pytest pytest-xdist
	$(if $(SWAP),$(@D)/bin/pip install --quiet --no-deps $(SWAP))
	touch $@

# The references of the ops and of the kernel kit, the list of the stable API, and the ops' type stub.
reference: $(READY)
	$(RUN) tools/regenerate.py

# Optional. Ascend's Triton takes the place of the stock one, so it gets its own environment.
check-ascend: $(ASCEND)/.ready
	$(ASCEND)/bin/kernport check --compile --backend ascend $(if $(OP),--op $(OP))

$(ASCEND)/.ready: pyproject.toml plugins/ascend/pyproject.toml
	$(PYTHON) -m venv $(ASCEND)
	$(ASCEND)/bin/pip install --quiet "$(TORCH)"
	$(ASCEND)/bin/pip uninstall --quiet --yes triton
	$(ASCEND)/bin/pip install --quiet triton-ascend==3.2.0 ascendnpu-ir==1.2.0 pybind11
	$(ASCEND)/bin/pip install --quiet --editable . --editable plugins/ascend
	touch $@

format: $(READY)
	$(RUN) -m ruff check --fix-only .
	$(RUN) -m ruff format .

lint: $(READY)
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy
	$(RUN) -c "from importlinter.cli import lint_imports_command as lint; lint()"

# A GPU build of torch brings its own Triton, which must stay; only a CPU build needs one installed.
.venv/.ready: pyproject.toml $(PLUGINS:=/pyproject.toml)
	$(PYTHON) -m venv .venv
	$(RUN) -m pip install --quiet "$(TORCH)"
	$(RUN) -m pip show --quiet triton 2>/dev/null || $(RUN) -m pip install --quiet "$(TRITON)"
	$(RUN) -m pip install --quiet --editable ".[test,lint]" $(EDITABLE_PLUGINS)
	touch $@
