PYTHON ?= python3
VENV ?= .venv
EXTRAS ?= dev
BIN := $(VENV)/bin
LONG := slow or torch or gcloud or hub
OPTIMISED := real_data or libtpu
QUICK := BERTGPT_TEST_QUICK_COMPILE=1
# The tests start many processes, and without bytecode each would compile what it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test test-long test-slow test-real test-all tables soak bench lint

install: $(VENV)/.installed

demo: install
	$(BIN)/bertgpt demo

# docs/architecture.md says how to turn on the tests that need torch, the hub, gcloud or public corpora.
test: $(VENV)/.installed-$(EXTRAS)
	$(QUICK) $(BIN)/pytest -q -n 2 --dist worksteal -m 'not ($(LONG) or $(OPTIMISED))' $(ARGS)

test-long: test-slow test-real

# It has a third worker because many of its tests wait for other processes or for downloads.
test-slow: $(VENV)/.installed-$(EXTRAS)
	$(QUICK) $(BIN)/pytest -q -n 3 --dist worksteal -m '($(LONG)) and not ($(OPTIMISED))' $(ARGS)

test-real: $(VENV)/.installed-$(EXTRAS)
	$(BIN)/pytest -q -m '$(OPTIMISED)' $(ARGS)

# `test` and `test-long`, with every recipe, mesh and hub checkpoint where they take a sample.
test-all:
	BERTGPT_TEST_ALL=1 $(MAKE) test test-long

# Trains every variant of every paper's table for a few steps, and lowers its published size for a TPU.
tables: $(VENV)/.installed-$(EXTRAS)
	BERTGPT_TEST_ALL=1 BERTGPT_TEST_HUB=1 $(QUICK) $(BIN)/pytest -q -n 2 tests/study/test_tables.py $(ARGS)

soak: $(VENV)/.installed-$(EXTRAS)
	$(BIN)/python tests/faults/soak.py $(ARGS)

# docs/performance.md has the arguments that name the data, and the slower benchmarks.
bench: $(VENV)/.installed
	$(BIN)/pip install --quiet --editable '.[parity]'
	$(BIN)/python experiments/benchmarks/compare.py $(ARGS)
	$(BIN)/python experiments/benchmarks/overheads.py
	$(BIN)/python experiments/benchmarks/layer_statistics.py

lint: $(VENV)/.installed-$(EXTRAS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("bertgpt needs Python 3.11 or later: try make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	@touch $@

$(VENV)/.installed-$(EXTRAS): pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[$(EXTRAS)]'
	@touch $@ $(VENV)/.installed
