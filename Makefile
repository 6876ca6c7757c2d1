PYTHON ?= python$(shell cat .python-version)
BIN = .venv/bin

.PHONY: demo test lint bench tables

demo: .venv/installed
	$(BIN)/python cleo.py --exp demo --method finetune moon cleave

# Huge pages spare the tests many page faults.
test: .venv/installed
	OMP_NUM_THREADS=1 GLIBC_TUNABLES=glibc.malloc.hugetlb=1 $(BIN)/python -m pytest --numprocesses 2 --dist loadgroup

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/installed
	$(BIN)/python tools/bench.py

# make tables VOC=/path/to/VOCdevkit
tables: .venv/installed
	$(BIN)/python tools/tables.py "$(VOC)"

.venv/installed: pyproject.toml .python-version
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
