PYTHON ?= python3
BIN := .venv/bin
DEMO ?= demo
PYTEST := $(BIN)/pytest --numprocesses 4 --dist loadfile --no-loadscope-reorder
QUICK := client errors file_jobs formats jobs requests scheduler settings stored_outcomes surface wire

# Most of what is installed is never imported, so each module is compiled at its first import.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo test programs quick lint

setup: .venv/installed
	@scripts/ensure-program redis-server

demo: setup
	mkdir -p $(DEMO)
	$(BIN)/python examples/docstrings.py > $(DEMO)/docstrings.csv
	$(BIN)/batchwell run $(DEMO)/docstrings.csv -o $(DEMO)/vectors.parquet --private --overwrite
	$(BIN)/python examples/neighbours.py $(DEMO)/vectors.parquet

test: .venv/compiled programs
	$(PYTEST)

programs: $(BIN)/pip
	@scripts/ensure-program redis-server
	-@scripts/ensure-program docker-compose
	-@scripts/ensure-program valkey-server
	-@scripts/ensure-program redis-server-6.2 redis-server=6.2 redis-server
	-@scripts/ensure-program chromium
	-@scripts/ensure-program minio minio-server
	-@scripts/ensure-program postgres-pgvector 'postgresql pgvector' postgres
	-@scripts/ensure-program llama-server 'llama.cpp=*=cpu*' llama-server

quick: setup
	$(PYTEST) $(QUICK:%=tests/test_%.py)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Or each of pytest's four processes would compile torch and the rest at the same moment.
.venv/compiled: .venv/installed
	-$(BIN)/pytest --collect-only >/dev/null
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# A recent pip takes half as long as the one that comes with Python 3.11.
.venv/installed: pyproject.toml requirements/constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet 'pip>=26'
	$(BIN)/pip install --quiet --no-compile --constraint requirements/constraints.txt --editable '.[dev]'
	touch $@
