PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
QUESTION ?= What is the capital of France?

VENV := .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt --editable

.PHONY: demo test pytest lint clean

demo: $(VENV)/installed
	$(BIN)/qcompile "$(MODEL)" --quantize int8 -o artifacts/demo
	$(BIN)/qrun artifacts/demo --prompt "$(QUESTION)" --temperature 0 --max-tokens 128

# mypy uses one core, so the tests start beside it.
test: $(VENV)/installed-test
	@$(MAKE) --no-print-directory --jobs 2 lint pytest

# The install compiles no bytecode, so without a cache each subprocess would compile its imports again.
pytest: $(VENV)/installed-test
	PYTHONDONTWRITEBYTECODE= PYTHONPYCACHEPREFIX="$(CURDIR)/$(VENV)/bytecode" \
		$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

lint: $(VENV)/installed-test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

clean:
	rm -rf $(VENV) artifacts/demo

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "qcompile needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) .
	@touch $@

$(VENV)/installed-test: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) ".[test]"
	@touch $@ $(VENV)/installed
