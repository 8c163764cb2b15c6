PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint requirements.lock
SOURCES := pyproject.toml requirements.lock build_ext.py $(wildcard csrc/*)

.PHONY: run chat lint test test-peers lock

run: .venv/installed
	$(BIN)/clawtrio gateway run

chat: .venv/installed
	$(BIN)/clawtrio chat

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest --numprocesses 3

test-peers: .venv/installed-dev
	$(BIN)/pytest -m peers --timeout 1800

lock: | $(BIN)/pip
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip compile --quiet --universal --all-extras --no-header --no-annotate pyproject.toml -o requirements.lock

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: $(SOURCES) | $(BIN)/pip
	$(INSTALL) --editable .
	touch $@

.venv/installed-dev: $(SOURCES) | $(BIN)/pip
	$(INSTALL) --editable '.[dev]'
	touch $@ .venv/installed
