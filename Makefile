PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Every member is a process, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint bench pcaps

demo: $(VENV)/.has-plot
	$(BIN)/prism run

test: $(VENV)/.has-test
	$(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal $(ARGS)

lint: $(VENV)/.has-lint $(VENV)/.has-test $(VENV)/.has-torch
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

BENCHMARKS ?= exact_sum allreduce scaling ddp services verify dissector fabric aie

bench: $(VENV)/.has-bench
	for name in $(BENCHMARKS); do $(BIN)/python -m benchmarks.$$name || exit; done

pcaps: $(VENV)/.has-plot
	$(BIN)/python pcaps/rebuild.py

# Debian without python3-venv leaves a python behind, but no pip.
$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra, so that a second run installs nothing.
$(VENV)/.has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@
