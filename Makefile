# Each target makes .venv and installs what it needs the first time.
PYTHON ?= python3
BIN := .venv/bin
LIBTPU ?= .venv/libtpu

.PHONY: demo test hosts compiled compiled-v5e models lint bench

demo: .venv/installed
	$(BIN)/python -m jaxbil.train --config vision.py:quick

test: .venv/installed-test
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile

hosts: .venv/installed-test
	$(BIN)/python -m pytest tests/hosts

compiled: .venv/installed-test
	$(BIN)/python -m pytest tests/compiled

# libtpu asks a cloud metadata server unless it has these settings. Where it is allowed, it also gets no network.
compiled-v5e: .venv/installed-test $(LIBTPU)
	PYTHONPATH=$(LIBTPU) JAX_PLATFORMS=cpu TPU_SKIP_MDS_QUERY=1 TPU_ACCELERATOR_TYPE=v5litepod-4 \
	TPU_WORKER_HOSTNAMES=localhost TPU_WORKER_ID=0 \
	$$(unshare -n true 2>/dev/null && echo unshare -n) $(BIN)/python -m pytest tests/compiled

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

# The version that the installed JAX asks for, in a folder of its own: JAX looks for a TPU whenever it can import it.
.venv/libtpu: .venv/installed-test
	rm -rf $@
	$(BIN)/pip install --quiet --no-deps --target $@ \
		"$$($(BIN)/python -c 'from importlib.metadata import requires; print(*(r.split(";")[0] for r in requires("jax") if r.startswith("libtpu")))')"
