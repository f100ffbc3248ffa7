PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
OLDEST := .venv-oldest
COMPILE := $(BIN)/uv pip compile --quiet --universal --python-version 3.10 --no-header --no-annotate

.PHONY: test lint test-slow test-oldest test-gpu demo bench lock

# The tests start hundreds of processes, and under PYTHONDONTWRITEBYTECODE each would compile the source again.
test: lint
	$(BIN)/python -m compileall -q validator
	$(BIN)/pytest -n 3 --dist loadfile

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

test-slow: $(VENV)/installed
	$(BIN)/pytest -m slow

# The lowest version that pyproject.toml allows of each dependency. TESTS narrows the run.
test-oldest: OLDEST_PYTHON ?= 3.10
test-oldest: $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(OLDEST_PYTHON) $(OLDEST)
	$(BIN)/uv pip install --compile-bytecode --python $(OLDEST) --resolution lowest-direct --editable '.[buckets]'
	$(BIN)/uv pip freeze --quiet --python $(OLDEST) --exclude-editable > $(OLDEST)/oldest.txt
	$(BIN)/uv pip install --quiet --python $(OLDEST) --constraint $(OLDEST)/oldest.txt --requirement requirements/dev.in uv
	$(OLDEST)/bin/pytest $(TESTS)

test-gpu: $(VENV)/installed
	$(BIN)/uv pip install --quiet --python $(BIN)/python --editable '.[gpu,gpu-tests]'
	$(BIN)/pytest -m gpu

demo: $(VENV)/installed
	$(BIN)/triton-validator demo

bench: $(VENV)/installed
	$(BIN)/python -m benchmarks

lock: $(BIN)/uv
	$(COMPILE) pyproject.toml --extra buckets --output-file requirements/runtime.lock
	$(COMPILE) pyproject.toml --extra buckets requirements/dev.in --constraint requirements/runtime.lock --output-file requirements/dev.lock
	$(COMPILE) pyproject.toml --extra buckets requirements/cpu.in --constraint requirements/runtime.lock --no-emit-package onnxruntime-gpu --output-file requirements/cpu.lock
	$(COMPILE) pyproject.toml --extra buckets requirements/cuda.in --constraint requirements/runtime.lock --output-file requirements/cuda.lock

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet uv

$(VENV)/installed: pyproject.toml requirements/dev.lock | $(BIN)/uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --requirement requirements/dev.lock --editable .
	touch $@
