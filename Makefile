PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -q -n 2 --dist loadfile

.PHONY: demo experiments test test-short test-all test-gpu lint docs bench

demo: $(VENV)/with-cli
	$(BIN)/python -m jaxfit demo

experiments: $(VENV)/with-base
	$(BIN)/python -m experiments $(ONLY)

test: $(VENV)/with-test
	$(PYTEST) -m "not thorough"

# What a new version of Python is likeliest to break.
test-short: $(VENV)/with-test
	$(PYTEST) -m "not thorough" tests/backend/tracing tests/backend/test_forks.py \
		tests/backend/test_tiering.py tests/fitting/test_fit.py tests/test_package.py

# The wide sweeps, and then the rest with everything compiled, and the fits all interpreted.
test-all: $(VENV)/with-test
	$(PYTEST)
	$(PYTEST) -m "not thorough" --mode compile
	$(PYTEST) -m "not thorough" --mode interpret --x64 on tests/fitting

# The processes share one GPU, so none may reserve its memory. Even small fits are sent there.
test-gpu: export XLA_PYTHON_CLIENT_PREALLOCATE = false
test-gpu: $(VENV)/with-cuda $(VENV)/with-test $(VENV)/with-ode
	$(BIN)/python -c "import jax; print(jax.devices('gpu'))"
	$(BIN)/python -m pytest -q -n auto -m "not thorough"
	JAX_DEFAULT_DEVICE=gpu $(BIN)/python -m pytest -q -n auto -m "not thorough" --mode compile \
		tests/fitting/execute tests/fitting/test_resident.py tests/linear/test_quadratic.py
	$(BIN)/python -m benchmarks gpu cores

lint: $(VENV)/with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/with-docs
	$(BIN)/mkdocs build --strict

# Cold starts are timed from bytecode, as a user's would be.
bench: $(VENV)/with-bench
	$(BIN)/python -m compileall -q jaxfit benchmarks
	$(BIN)/python -m benchmarks $(ONLY)

# An environment made by too old a Python would stay, and spoil every later try.
$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 14) or sys.exit("jaxfit needs Python 3.14 or later: name one, as in make demo PYTHON=python3.14")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/with-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".$(if $(filter base,$*),,[$*])"
	touch $@
