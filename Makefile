PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

.PHONY: lab test notebooks docs

# Start JupyterLab, on this machine only and behind a token. LAB_FLAGS passes it more options.
lab: $(READY)
	$(BIN)/jupyter lab notebooks --ip=127.0.0.1 $(if $(filter 0,$(shell id -u)),--allow-root) $(LAB_FLAGS)

# Every check. The tests and notebooks use a GPU if there is one.
test: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -n 2
	$(BIN)/pytest --nbval notebooks

# Run the notebooks on the CPU and save their outputs.
notebooks: $(READY)
	$(BIN)/python tools/run_notebooks.py notebooks/*.ipynb

# Rewrite the tables in README.md and docs/ from the shipped recordings.
docs: $(READY)
	$(BIN)/python tools/update_tables.py

$(READY): requirements.txt pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "Python 3.11 or later is needed. Name one: make $(MAKECMDGOALS) PYTHON=python3.12"; exit 1; }
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --requirement requirements.txt
	touch $@
