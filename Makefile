PYTHON ?= python3
BIN := .venv/bin
LOWEST ?= build/lowest
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint requirements.lock --editable

# The install compiles nothing, so without a cache each new process would compile PyTorch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint lowest

demo: .venv/.core
	mkdir -p out
	$(BIN)/coverfit fit examples/data/flights.csv --target arr_delay --cover 90% --loss padding \
		--test examples/data/flights_new.csv -o out/delay.coverfit

test: .venv/.dev
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal --quiet

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The tests, or those in TESTS, with each dependency at the lowest version that pyproject.toml allows.
lowest:
	test -d $(LOWEST) || $(PYTHON) -m venv $(LOWEST)
	sed -nE '/^dependencies/,/^]/s/^ *"([^>]+)>=([0-9.]+).*/\1==\2/p' pyproject.toml > $(LOWEST)/pins.txt
	$(LOWEST)/bin/python -m pip install --quiet --no-compile --constraint $(LOWEST)/pins.txt --editable ".[dev]"
	$(LOWEST)/bin/python -m pytest --quiet $(TESTS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml requirements.lock | $(BIN)/python
	$(INSTALL) .
	touch $@

.venv/.dev: pyproject.toml requirements.lock | $(BIN)/python
	$(INSTALL) ".[dev]"
	touch $@
