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

.PHONY: demo test lint

demo: $(READY)
	$(RUN) examples/demo.py

test: $(READY)
	$(RUN) -m pytest -n auto --maxprocesses 12 --dist loadgroup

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
