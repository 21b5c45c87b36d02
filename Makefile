# Each target builds the virtual environment that it needs. PYTHON must be 3.10 to 3.13.
PYTHON ?= python3
VENV := .venv
UV := .venv-tools/bin/uv
INSTALL := $(UV) pip install --quiet --compile-bytecode --python
PYTEST := -m pytest --numprocesses 2

.PHONY: demo test lint

demo: $(VENV)/.demo
	$(VENV)/bin/python scripts/run_notebook.py notebooks/quickstart.ipynb

test: $(VENV)/.dev
	$(VENV)/bin/python $(PYTEST)

lint: $(VENV)/.dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

$(UV):
	$(PYTHON) -m venv .venv-tools
	.venv-tools/bin/pip install --quiet uv

$(VENV)/bin/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: pyproject.toml | $(UV) $(VENV)/bin/python
	$(INSTALL) $(VENV) --editable '.[xla,demo]'
	touch $@

$(VENV)/.dev: pyproject.toml | $(UV) $(VENV)/bin/python
	$(INSTALL) $(VENV) --editable '.[xla,test,dev]'
	touch $@
