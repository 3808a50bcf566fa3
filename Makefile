PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
C_SOURCES = $(wildcard kernels_cu/*/* tools/*.[ch] tests/*/*.c examples/*/*.c)

.PHONY: demo test test-variants lint format

demo: $(VENV)/has-runtime
	$(BIN)/cudrv demo

test: $(VENV)/has-test
	$(BIN)/pytest -q -n auto --maxprocesses 12

# Compiles every listed kernel variant, where `test` compiles two of each kernel.
test-variants: $(VENV)/has-test
	$(BIN)/python -m tools.check_variants

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/clang-format --dry-run --Werror $(C_SOURCES)

format: $(VENV)/has-lint
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(C_SOURCES)

$(VENV)/has-runtime: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/has-%: $(VENV)/has-runtime
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@
