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

TRITON32 := .venv/triton32

ASCEND := .venv/ascend

.PHONY: demo test test-slow test-outside test-triton32 check-ascend lint

demo: $(READY)
	$(RUN) examples/demo.py

test: $(READY)
	$(RUN) -m pytest -n auto --maxprocesses 12 --dist loadgroup -m "not slow"

test-slow: $(READY)
	$(RUN) -m pytest -n auto --maxprocesses 12 --dist loadgroup -m slow

# The template, the tutorial and the example plugins, in an environment of their own.
test-outside: $(READY)
	$(RUN) -m pytest tests/outside

# Cambricon's and Ascend's Tritons are forks of 3.2, so their kernels and the portable ones must keep to that language.
test-triton32: $(READY) $(TRITON32)
	PYTHONPATH=$(TRITON32) $(RUN) -c "import triton; assert triton.__version__ == '3.2.0'"
	PYTHONPATH=$(TRITON32) $(RUN) -m pytest -n auto --maxprocesses 12 -m triton32

$(TRITON32): | $(READY)
	$(RUN) -m pip install --quiet --no-deps --target $@ triton==3.2.0

# Optional. Ascend's Triton takes the place of the stock one, so it gets its own environment.
check-ascend: $(ASCEND)/.ready
	$(ASCEND)/bin/kernport check --compile --backend ascend $(if $(OP),--op $(OP))

$(ASCEND)/.ready: setup.cfg plugins/ascend/setup.cfg
	$(PYTHON) -m venv $(ASCEND)
	$(ASCEND)/bin/pip install --quiet "$(TORCH)"
	$(ASCEND)/bin/pip uninstall --quiet --yes triton
	$(ASCEND)/bin/pip install --quiet triton-ascend==3.2.0 ascendnpu-ir==1.2.0 pybind11
	$(ASCEND)/bin/pip install --quiet --editable . --editable plugins/ascend
	touch $@

lint: $(READY)
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy
	$(RUN) -c "from importlinter.cli import lint_imports_command as lint; lint()"

# A GPU build of torch brings its own Triton, which must stay; only a CPU build needs one installed.
.venv/.ready: setup.cfg $(PLUGINS:=/setup.cfg)
	$(PYTHON) -m venv .venv
	$(RUN) -m pip install --quiet "$(TORCH)"
	$(RUN) -m pip show --quiet triton 2>/dev/null || $(RUN) -m pip install --quiet "$(TRITON)"
	$(RUN) -m pip install --quiet --editable ".[test,lint]" $(PLUGINS:%=--editable %)
	touch $@
