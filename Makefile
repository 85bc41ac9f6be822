PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow lint bench

demo: .venv/.lite
	$(BIN)/python examples/demo.py

test: .venv/.lite,dev
	$(BIN)/pytest

test-slow: .venv/.lite,dev
	$(BIN)/pytest -m slow

lint: .venv/.lite,dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.lite,dev
	$(BIN)/python -m benchmarks.lite

# The stamp's name lists the extras.
.venv/.lite .venv/.lite,dev: .venv/.%: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e '.[$*]'
	touch $@
