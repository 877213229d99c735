MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PYTHON ?= python3
VENV ?= .venv

GPU := $(shell nvidia-smi -L >/dev/null 2>&1 && echo ,cuda)
# With a GPU, pip must be free to match torch to FlashInfer. Without, take the release that CI tests.
TORCH ?= $(if $(GPU),torch,torch==2.13.0)

.PHONY: run test lint

run: $(VENV)/.installed
	$(VENV)/bin/radixlm serve $(MODEL) $(ARGS)

test: $(VENV)/.installed
	$(VENV)/bin/pytest $(ARGS)

lint: $(VENV)/.installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet '$(TORCH)' --editable '.[dev$(GPU)]'
	touch $@
