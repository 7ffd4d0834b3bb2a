# Each target makes .venv and installs what it needs the first time.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test models lint bench

demo: .venv/installed
	$(BIN)/python -m jaxbil.train --config vision.py:quick

test: .venv/installed-test
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile

# Into the Hugging Face cache, for the tests marked real_models.
models: .venv/installed
	xargs -I MODEL $(BIN)/jaxbil info MODEL --text "Once upon a time" < tests/real-models.txt

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed-bench
	$(BIN)/python benchmarks/all.py

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("jaxbil needs Python 3.11 or later: try make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@ .venv/installed
