PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint bench gpu clean

demo: $(VENV)/.sklearn
	$(BIN)/python examples/diabetes.py

test: $(VENV)/.test
	$(BIN)/python -m pytest --numprocesses 2

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.bench .venv-adelie
	$(BIN)/python bench/run.py

# adelie needs NumPy 1. Where it does not install, the benchmark says that it was not run.
.venv-adelie:
	-$(PYTHON) -m venv $@ && $@/bin/python -m pip install --quiet adelie

gpu: $(VENV)/.cuda
	$(BIN)/python bench/gpu.py

clean:
	rm -rf $(VENV) .venv-adelie bench/results

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra in pyproject.toml.
$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
