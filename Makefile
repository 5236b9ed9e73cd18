PYTHON ?= python3
# The oldest supported Python, for JAX 0.10 and for adelie. The variable lets pyenv find it.
OLDEST_PYTHON ?= PYENV_VERSION=3.11 python3.11
VENV ?= .venv
BIN := $(VENV)/bin
IN_TWO := --numprocesses 2 --dist worksteal

.PHONY: demo test test-slow test-oldest lint bench gpu clean

demo: $(VENV)/.sklearn
	$(BIN)/python examples/diabetes.py

test: $(VENV)/.test
	$(BIN)/python -m pytest $(IN_TWO) -m "not slow"

test-slow: $(VENV)/.test
	$(BIN)/python -m pytest $(IN_TWO) -m slow

# The tests again, with every dependency at the least version that pyproject.toml allows.
test-oldest: .venv-oldest/.test
	JAXREG_EXAMPLES=20 .venv-oldest/bin/python -m pytest $(IN_TWO) -m "not slow" --ignore tests/test_bench.py

.venv-oldest/.test: pyproject.toml
	$(OLDEST_PYTHON) -m venv $(@D)
	grep -oE '[a-z-]+(\[[a-z,]+\])?>=[0-9.]+' $< | sed -E 's/(\[.*\])?>=/==/' > $(@D)/oldest.txt
	$(@D)/bin/python -m pip install --quiet --constraint $(@D)/oldest.txt --editable ".[test]"
	touch $@

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.bench .venv-adelie
	$(BIN)/python bench/run.py

# adelie needs NumPy 1. Where it does not install, the benchmark says that it was not run.
.venv-adelie:
	-$(OLDEST_PYTHON) -m venv $@ && $@/bin/python -m pip install --quiet adelie

gpu: $(VENV)/.cuda
	$(BIN)/python bench/gpu.py

clean:
	rm -rf $(VENV) .venv-adelie .venv-oldest bench/results

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra in pyproject.toml.
$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
