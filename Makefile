PYTHON ?= python3
VENV ?= .venv
EXTRAS ?= dev
BIN := $(VENV)/bin
LONG := real_data or libtpu

.PHONY: install demo test test-long lint

install: $(VENV)/.installed

demo: install
	$(BIN)/bertgpt demo

# docs/architecture.md says how to turn on the tests that need torch, the hub, gcloud or public corpora.
test: $(VENV)/.installed-$(EXTRAS)
	BERTGPT_TEST_QUICK_COMPILE=1 $(BIN)/pytest -q -n 2 --dist loadfile -m 'not ($(LONG))' $(ARGS)

test-long: $(VENV)/.installed-$(EXTRAS)
	$(BIN)/pytest -q -m '$(LONG)' $(ARGS)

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
