# Each target makes its environment and installs what it needs the first time.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
LIBTPU ?= $(VENV)/libtpu
# ARGS goes to pytest or to the benchmarks, as in `make test ARGS="-k boolean"` or `make bench ARGS=--quick`.
ARGS ?=

.PHONY: demo test hosts compiled compiled-v5e models lint bench

demo: $(VENV)/installed
	$(BIN)/python -m jaxbil.train --config vision.py:quick

test: $(VENV)/installed-test
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile -m "not slow" $(ARGS)

hosts: $(VENV)/installed-test
	$(BIN)/python -m pytest tests/hosts $(ARGS)

compiled: $(VENV)/installed-test
	$(BIN)/python -m pytest tests/compiled $(ARGS)

# libtpu asks a cloud metadata server unless it has these settings. Where that is allowed, it also gets no network.
compiled-v5e: $(VENV)/installed-test $(LIBTPU)
	PYTHONPATH=$(LIBTPU) JAX_PLATFORMS=cpu TPU_SKIP_MDS_QUERY=1 TPU_ACCELERATOR_TYPE=v5litepod-4 \
	TPU_WORKER_HOSTNAMES=localhost TPU_WORKER_ID=0 \
	$$(unshare -n true 2>/dev/null && echo unshare -n) $(BIN)/python -m pytest tests/compiled $(ARGS)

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

# The version that the installed JAX asks for, in a folder of its own: JAX looks for a TPU whenever it can import it.
$(VENV)/libtpu: $(VENV)/installed-test
	rm -rf $@
	$(BIN)/pip install --quiet --no-deps --target $@ \
		"$$($(BIN)/python -c 'from importlib.metadata import requires; print(*(r.split(";")[0] for r in requires("jax") if r.startswith("libtpu")))')"
