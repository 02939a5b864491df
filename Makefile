PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: run test lint

run: $(VENV)/installed
	$(BIN)/dnnkit profile resnet50

test: lint $(VENV)/emulator/python
	EMULATOR=$(VENV)/emulator $(BIN)/pytest -n auto

lint: $(VENV)/installed-for-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet -e .
	touch $@

$(VENV)/installed-for-tests: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet -e '.[test]'
	touch $@

$(VENV)/emulator/python: tests/emulated/install.sh | $(BIN)/python
	tests/emulated/install.sh $(VENV)/emulator $(BIN)/pip || echo "No emulator: the other architecture will be skipped."
