PYTHON ?= python3
VENV ?= .venv
PINS ?= requirements/dev.txt
BIN := $(VENV)/bin

.PHONY: demo test test-slow test-all lint libraries benchmarks test-oldest test-newest

demo: $(VENV)/installed
	$(BIN)/python examples/digits.py

test: $(VENV)/installed
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m "not slow"

# One file a worker, since the distributed tests share their launches.
test-slow: $(VENV)/installed
	$(BIN)/python -m pytest -q -n 2 --dist loadfile -m slow

test-all: test test-slow

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Adds the third-party models and quantizers, whose tests are skipped without them.
libraries: $(VENV)/installed
	$(BIN)/python -m pip install -q -r requirements/libraries.txt

benchmarks: $(VENV)/installed
	$(BIN)/python benchmarks/overhead.py
	$(BIN)/python benchmarks/memory.py
	$(BIN)/python benchmarks/investigation.py
	$(BIN)/python benchmarks/tracing.py

test-oldest:
	$(MAKE) test-all VENV=.venv-oldest PINS=requirements/oldest.txt PYTHON=python3.10

test-newest:
	$(MAKE) test-all VENV=.venv-newest PINS=requirements/newest.txt

$(VENV)/installed: pyproject.toml $(PINS) requirements/tools.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q -r $(PINS) -e .
	touch $@
