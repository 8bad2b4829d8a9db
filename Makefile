PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup demo test lint bench gpu browser

setup: .venv/.ready

.venv/.ready: requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --requirement requirements.txt
	$(BIN)/pip install --quiet --no-deps --editable .
	touch $@

demo: setup
	$(BIN)/headwise ablate addition --prune --out out/demo

test: setup browser
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: setup
	$(BIN)/pip install --quiet nnsight==0.8.1
	$(BIN)/pytest --quiet tests/interp/models/test_zoo.py
	$(BIN)/python -m benchmarks.speed
	$(BIN)/python -m benchmarks.small_calls
	$(BIN)/python -m benchmarks.long_prompts
	$(BIN)/python -m benchmarks.large
	$(BIN)/python -m benchmarks.experts
	$(BIN)/python -m benchmarks.two_terms
	$(BIN)/python -m benchmarks.workers
	$(BIN)/python -m benchmarks.coverage
	$(BIN)/python -m benchmarks.screening
	$(BIN)/python -m benchmarks.neurons
	$(BIN)/python -m benchmarks.explain_graph
	$(BIN)/python -m benchmarks.tracing
	$(BIN)/python -m benchmarks.circuits
	$(BIN)/python -m benchmarks.generation
	$(BIN)/python -m benchmarks.retrieval
	$(BIN)/python -m benchmarks.explain
	$(BIN)/python -m benchmarks.first_figure
	$(BIN)/python -m benchmarks.memory
	$(BIN)/python -m benchmarks.commands

gpu: setup
	@$(BIN)/python -c "import sys, torch; sys.exit(None if torch.cuda.is_available() else 'torch finds no CUDA device')"
	@$(BIN)/python -c "import torch; print(torch.cuda.get_device_name(), 'with torch', torch.__version__)"
	HF_HUB_OFFLINE=1 $(BIN)/python -m benchmarks.gpu
	HF_HUB_OFFLINE=1 $(BIN)/pytest --quiet -m "" tests/interp/backends/test_devices.py \
	  tests/interp/models/test_tensor_cores.py tests/interp/models/test_spread.py

# Where this cannot install Chromium the browser tests are skipped, except in CI, where they fail.
browser:
	@command -v chromium chromium-browser google-chrome >/dev/null || \
	  { [ "$$(id -u)" = 0 ] && command -v apt-get >/dev/null && apt-get update -qq && \
	    apt-get install -y -qq chromium fonts-noto-color-emoji >/dev/null; } || \
	  echo "Install Chromium to run the browser tests."
