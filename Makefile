PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
# The supported versions, other than those that requirements.txt pins.
OTHER_VERSIONS ?= oldest newest triton-3.8.0
# Which tests `test-broad` looks through, and which run on those other versions.
BROAD_TESTS ?= tests
OTHER_TESTS ?= -m "not (sweep and broad)"
PYTEST := $(BIN)/pytest -n 2 --dist worksteal
# Tests that need a browser or a new environment, or that read only lab books.
PINNED_ONLY := test_browser.py test_labbook_browser.py test_install.py bench/test_book.py
OVERLAY = $(BIN)/python -m pip install --no-compile --upgrade --target $(@D)
# Each notebook's cells must stay in one process, and in order.
NBVAL := $(BIN)/pytest --nbval notebooks -n 2 --dist loadfile

.PHONY: lab test test-all test-broad notebooks docs site binder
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

test-all: test test-broad $(OTHER_VERSIONS:%=test-with-%)

test-broad: $(READY)
	$(PYTEST) -m broad $(BROAD_TESTS)

# The tests and notebooks with other versions first on the path: every architecture, but one case
# of each sweep. What touches neither PyTorch nor Triton is left out.
test-with-%: export PYTHONPATH = $(CURDIR)/.venv/$*
test-with-%: .venv/%/.installed
	$(BIN)/python -c 'import torch, triton; print(torch.__version__, triton.__version__); assert "/$*/" in triton.__file__'
	$(PYTEST) $(OTHER_TESTS) $(PINNED_ONLY:%=--ignore tests/%) -k "not HuggingFace and not test_the_example"
	$(NBVAL)

# Run the notebooks on the CPU and save their outputs.
notebooks: $(READY)
	$(BIN)/python tools/run_notebooks.py notebooks/*.ipynb

# Rewrite the tables in README.md and docs/ from the shipped recordings.
docs: $(READY)
	$(BIN)/python -m tools.update_tables

# Build the web edition in build/site. Any warning fails it, and a broken link within it is one.
site: .venv/site/.installed
	rm -rf build/site
	.venv/site/bin/sphinx-build --quiet --fail-on-warning --fresh-env \
		--conf-dir docs/site --doctree-dir build/doctrees . build/site

# Build Binder's environment with micromamba, and run the book in it.
binder:
	tools/check_binder.sh

$(READY): requirements.txt pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "Python 3.11 or later is needed. Name one: make $(MAKECMDGOALS) PYTHON=python3.12"; exit 1; }
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --requirement requirements.txt
	touch $@

.venv/site/.installed: docs/site/requirements.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --requirement $<
	touch $@

.venv/triton-%/.installed: | $(READY)
	$(OVERLAY) --no-deps triton==$*
	touch $@

.venv/newest/.installed: requirements-newest.txt | $(READY)
	rm -rf $(@D)
	$(OVERLAY) --requirement $<
	touch $@

.venv/oldest/.installed: tests/colab.txt | $(READY)
	rm -rf $(@D)
	$(OVERLAY) $$(grep -E '^(torch|triton)=' $<)
	$(OVERLAY) --no-deps $$(grep -Ev '^(#|torch=|triton=)' $<)
	touch $@
