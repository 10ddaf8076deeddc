# Every target but test-gpu works in its own environment, so a torch that you have installed is left alone.
PYTHON ?= python3
VENV ?= .venv
DEVICE ?= cuda
BIN := $(VENV)/bin

.PHONY: demo tensorboard test test-gpu lint benchmark

demo: $(VENV)/.examples
	$(BIN)/python examples/digits.py

tensorboard: $(VENV)/.examples
	$(BIN)/tensorboard --logdir lightning_logs

# Without --no-loadscope-reorder, the files with the fewest tests run last. They are slow, so a core would be left idle.
test: $(VENV)/.dev
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

# It uses the torch that you have, and installs nothing. DEVICE=cpu rehearses it without a GPU.
test-gpu:
	$(PYTHON) -m benchmarks.gpu --device $(DEVICE)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: $(VENV)/.dev
	$(BIN)/python -m benchmarks.peers

$(VENV)/.examples $(VENV)/.dev: $(VENV)/.%: pyproject.toml
	PYTHON=$(PYTHON) sh scripts/environment.sh $(VENV) --editable ".[$*]"
	touch $@
