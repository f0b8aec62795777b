PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
# The supported Tritons, other than the one that requirements.txt pins.
OTHER_TRITONS ?= 3.6.0 3.8.0 3.9.0
# Which tests `test-broad` looks through, and which run on those other Tritons.
BROAD_TESTS ?= tests
OTHER_TESTS ?= -m "not (sweep and broad)"
PYTEST := $(BIN)/pytest -n 2 --dist worksteal
# Tests that need a browser or a new environment, or that read only lab books.
PINNED_ONLY := test_browser.py test_labbook_browser.py test_install.py bench/test_book.py
# Each notebook's cells must stay in one process, and in order.
NBVAL := $(BIN)/pytest --nbval notebooks -n 2 --dist loadfile

.PHONY: lab test test-all test-broad notebooks docs binder
.SECONDARY:

# Start JupyterLab, on this machine only and behind a token. LAB_FLAGS passes it more options.
lab: $(READY)
	$(BIN)/labkit lab notebooks $(LAB_FLAGS)

# Every check, with one case of each broad sweep. The tests and notebooks use a GPU if there is one.
test: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(PYTEST) -m "not broad"
	$(NBVAL)

test-all: test test-broad $(OTHER_TRITONS:%=test-triton-%)

test-broad: $(READY)
	$(PYTEST) -m broad $(BROAD_TESTS)

# The tests and notebooks with another Triton first on the path: every architecture, but one case
# of each sweep. What never touches Triton is left out.
test-triton-%: export PYTHONPATH = $(CURDIR)/.venv/triton-$*$(ALSO_FIRST)
test-triton-%: .venv/triton-%/.installed
	$(BIN)/python -c 'import triton; assert triton.__version__ == "$*"'
	$(PYTEST) $(OTHER_TESTS) $(PINNED_ONLY:%=--ignore tests/%) -k "not HuggingFace and not test_the_example"
	$(NBVAL)

# Triton 3.6.0 is Colab's, so that run has Colab's other packages too, but for its PyTorch.
test-triton-3.6.0: ALSO_FIRST = :$(CURDIR)/.venv/colab
test-triton-3.6.0: .venv/colab/.installed

# Run the notebooks on the CPU and save their outputs.
notebooks: $(READY)
	$(BIN)/python tools/run_notebooks.py notebooks/*.ipynb

# Rewrite the tables in README.md and docs/ from the shipped recordings.
docs: $(READY)
	$(BIN)/python tools/update_tables.py

# Build Binder's environment with micromamba, and run the book in it.
binder:
	tools/check_binder.sh

$(READY): requirements.txt pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "Python 3.11 or later is needed. Name one: make $(MAKECMDGOALS) PYTHON=python3.12"; exit 1; }
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --requirement requirements.txt
	touch $@

.venv/triton-%/.installed: | $(READY)
	$(BIN)/python -m pip install --no-deps --upgrade --target $(@D) triton==$*
	touch $@

.venv/colab/.installed: tests/colab.txt | $(READY)
	rm -rf $(@D)
	$(BIN)/python -m pip install --no-deps --target $(@D) $$(grep -Ev '^(#|torch=|triton=)' $<)
	PYTHONPATH=$(@D) $(BIN)/python -c 'import ipywidgets; assert "/colab/" in ipywidgets.__file__'
	touch $@
