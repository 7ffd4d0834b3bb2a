# Each target makes its environment and installs what it needs the first time.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# ARGS goes to pytest or to the benchmarks, as in `make test ARGS="-k boolean"` or `make bench ARGS=--quick`.
ARGS ?=

.PHONY: demo test compiled models lint bench

demo: $(VENV)/installed
	$(BIN)/python -m jaxbil.train --config vision.py:quick

test: $(VENV)/installed-test
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile -m "not slow" $(ARGS)

compiled: $(VENV)/installed-test
	$(BIN)/python -m pytest tests/compiled $(ARGS)

# Into the Hugging Face cache, for the tests marked real_models.
models: $(VENV)/installed
	xargs -I MODEL $(BIN)/jaxbil info MODEL --text "Once upon a time" < tests/real-models.txt

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/installed-bench
	$(BIN)/python benchmarks/all.py $(ARGS)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("jaxbil needs Python 3.11 or later: try make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@ $(VENV)/installed

# With VENV=.venv-oldest, every dependency is at its lower bound in pyproject.toml. pip cannot choose so, and uv can.
.venv-oldest/installed-test: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode --resolution lowest-direct --upgrade \
		--editable '.[test]'
	touch $@ $(VENV)/installed
