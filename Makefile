PYTHON ?= python3
VENV ?= .venv

.PHONY: demo test lint

demo: $(VENV)/.package
	$(VENV)/bin/onnxq demo

test: $(VENV)/.tools
	$(VENV)/bin/pytest -n auto --dist worksteal

lint: $(VENV)/.tools
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/python .ci/plain_code.py onnxq
	$(VENV)/bin/mypy onnxq
	$(VENV)/bin/lint-imports

$(VENV)/.package: setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --editable .
	touch $@

$(VENV)/.tools: $(VENV)/.package
	$(VENV)/bin/pip install --quiet --editable '.[test,lint]'
	touch $@
