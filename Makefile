# Every target sets up what it needs, in .venv.
PYTHON ?= python3
# Installed only where $(PYTHON) has no suitable torch of its own.
TORCH ?= torch==2.13.0
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check

.PHONY: demo test lint docs notebooks accuracy bench validate findings

demo: .venv/has-base
	$(BIN)/netsim demo

test: .venv/has-dev
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/has-dev
	$(BIN)/mkdocs build --strict --quiet

notebooks: .venv/has-notebooks
	$(BIN)/jupyter lab --ServerApp.root_dir=. --LabApp.default_url=/lab/tree/notebooks

accuracy: .venv/has-base
	$(BIN)/python -m benchmarks.accuracy
	$(BIN)/python -m benchmarks.accuracy_tcp
	$(BIN)/python -m benchmarks.accuracy_split
	$(BIN)/python -m benchmarks.accuracy_inference
	$(BIN)/python -m benchmarks.accuracy_hivemind
	$(BIN)/python -m benchmarks.accuracy_dtfm
	$(BIN)/python -m benchmarks.accuracy_ranges
	$(BIN)/python -m benchmarks.accuracy_loss
	$(BIN)/python -m benchmarks.accuracy_plan

bench: .venv/has-base
	$(BIN)/python -m benchmarks.performance

validate: .venv/has-base
	$(BIN)/python -m benchmarks.validate
	$(BIN)/python -m benchmarks.validate_scripts

findings: .venv/has-digits .venv/has-tune
	$(BIN)/python -m benchmarks.findings

# A torch that is already there is linked in, so a GPU build is neither replaced nor fetched again.
define FIND_TORCH
import importlib.metadata as metadata
torch = metadata.distribution("torch")
assert (2, 11) <= tuple(map(int, torch.version.split(".")[:2])) < (3, 0)
print(torch.locate_file(""))
endef
export FIND_TORCH

.venv/has-torch:
	@$(PYTHON) -c 'import sys; sys.exit("netsim needs Python 3.11 or later: try make PYTHON=python3.12" if sys.version_info < (3, 11) else 0)'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	@if ! $(BIN)/python -c "$$FIND_TORCH" >/dev/null 2>&1; then \
	  if found=$$($(PYTHON) -c "$$FIND_TORCH" 2>/dev/null); then \
	    echo "Using the torch in $$found"; \
	    echo "$$found" > "$$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])')/torch.pth"; \
	  else echo "Installing $(TORCH)"; $(PIP) "$(TORCH)"; fi; \
	fi
	@touch $@

.venv/has-base: pyproject.toml .venv/has-torch
	$(PIP) --editable .
	@touch $@

.venv/has-%: pyproject.toml .venv/has-torch
	$(PIP) --editable ".[$*]"
	@touch $@
