PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup demo test lint

setup: .venv/installed
	@scripts/ensure-program redis-server

demo: setup
	$(BIN)/python examples/demo.py

test: setup
	-@scripts/ensure-program docker-compose
	-@scripts/ensure-program valkey-server
	$(BIN)/pytest --numprocesses 4 --dist loadfile

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: pyproject.toml requirements/constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint requirements/constraints.txt --editable '.[dev]'
	touch $@
