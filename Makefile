MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PYTHON ?= python3
VENV ?= .venv

GPU := $(shell nvidia-smi -L >/dev/null 2>&1 && echo ,cuda)
# With a GPU, pip must be free to match torch to FlashInfer. Without, take the release that CI tests.
TORCH ?= $(if $(GPU),torch,torch==2.13.0)

.PHONY: run test lint test-install

run: $(VENV)/.installed
	$(VENV)/bin/radixlm serve $(MODEL) $(ARGS)

# Some GPU tests take the whole card, so with one they run in turn.
test: $(VENV)/.installed
	OMP_NUM_THREADS=1 $(VENV)/bin/pytest $(if $(GPU),,-n 2 --dist loadfile) $(ARGS)

lint: $(VENV)/.installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

# The development tools pin versions and hide missing files, so install without them and run elsewhere.
test-install:
	set -e; root=$$PWD; work=$$(mktemp -d); trap 'rm -rf "$$work"' EXIT; cp examples/extract.py "$$work"; cd "$$work"; \
	$(PYTHON) -m pip wheel --quiet --no-deps "$$root"; \
	for source in *.whl $(if $(wildcard .git),"git+file://$$root"); do \
	  $(PYTHON) -m venv --clear venv; venv/bin/pip install --quiet --no-compile '$(TORCH)' "$$source"; \
	  venv/bin/python extract.py; venv/bin/radixlm --help >/dev/null; \
	  venv/bin/python -c 'import radixlm_srt.commands.serve, radixlm_srt.commands.batch'; \
	done

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet '$(TORCH)' --editable '.[dev$(GPU)]'
	touch $@
