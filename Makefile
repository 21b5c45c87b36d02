# Each target builds the virtual environment that it needs. PYTHON must be 3.10 to 3.13.
PYTHON ?= python3
VENV := .venv
UV := .venv-tools/bin/uv
INSTALL := $(UV) pip install --quiet --compile-bytecode --python
PYTEST := -m pytest --numprocesses 2 --dist worksteal
# For the test-* targets: which tests to run; all by default.
TESTS ?=
CYCLES ?= 200

# The stacks that we claim. Each pins what its image has.
colab_python := 3.13
colab_pins := torch==2.9.0 torch_xla==2.9.0 ipython==7.34.0 ipykernel==6.17.1 ipywidgets==7.7.1 psutil==5.9.5 \
	traitlets==5.7.1 cloudpickle==3.1.2 numpy==2.1.3 accelerate==1.14.0 transformers==5.15.0 'jupyter_client<8'
kaggle_python := 3.12
kaggle_pins := torch==2.8.0 torch_xla==2.8.0
older_python := 3.11
older_pins := torch==2.7.1 torch_xla==2.7.0
oldest_python := 3.10
oldest_pins := torch==2.6.0 torch_xla==2.6.1
# uv does not look among pyenv's versions by itself.
find_python = $(or $(lastword $(wildcard $(shell pyenv root 2>/dev/null)/versions/$(1).*/bin/python)),$(1))

.PHONY: demo test test-slow lint docs bench soak
.PRECIOUS: .venv-%/.ready

demo: $(VENV)/.demo
	$(VENV)/bin/python scripts/run_notebook.py notebooks/quickstart.ipynb

test: $(VENV)/.dev
	$(VENV)/bin/python $(PYTEST)

test-slow: $(VENV)/.dev .venv-colab/.ready
	PATH="$(CURDIR)/.venv-tools/bin:$$PATH" TEST_DEADLINE=1800 $(VENV)/bin/python -m pytest -m slow

# test-colab, test-kaggle, test-older, test-oldest
test-%: .venv-%/.ready
	.venv-$*/bin/python $(PYTEST) $(TESTS)

lint: $(VENV)/.dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

docs: $(VENV)/.dev
	$(VENV)/bin/python scripts/write_troubleshooting.py

bench: $(VENV)/.dev
	PYTHONPATH=tests $(VENV)/bin/python benchmarks/bench.py $(ONLY)

soak: $(VENV)/.dev
	PYTHONPATH=tests $(VENV)/bin/python benchmarks/soak.py --cycles $(CYCLES)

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

.venv-%/.ready: pyproject.toml | $(UV)
	$(UV) venv --quiet --clear --seed --python $(call find_python,$($*_python)) .venv-$*
	$(INSTALL) .venv-$* --editable '.[test]' $($*_pins)
	touch $@
