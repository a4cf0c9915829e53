PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: report lab test test-slow lint reference chart

report: $(VENV)/.installed  ## the micro study: in full on a GPU, and at smaller sizes on a CPU
	$(BIN)/narrowlab run micro

lab: $(VENV)/.installed  ## as root, add LAB_FLAGS=--allow-root
	$(BIN)/jupyter lab --ServerApp.root_dir=. --LabApp.default_url=/lab/tree/notebooks/start.ipynb $(LAB_FLAGS)

test: $(VENV)/.installed-dev lint
	$(BIN)/pytest -q -rs --numprocesses auto --maxprocesses 8 --dist loadgroup

test-slow: $(VENV)/.installed-dev  ## about an hour; downloads models, and installs afresh (15 GB)
	$(BIN)/pytest -q -rsP --show-capture=stdout -m slow

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

reference: $(VENV)/.installed  ## redraw the stored runs and reports/index.html; needs no GPU
	for run in reports/reference/*/; do $(BIN)/narrowlab report $$run || exit; done
	$(BIN)/narrowlab index

chart: $(VENV)/.installed-dev  ## redraw the README's picture; needs Chromium
	$(BIN)/python tools/readme_chart.py

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $(VENV)/.installed $@
