PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
PYTEST := pytest -n 2 --dist worksteal

# Containers often set this. Each process that a test starts would then compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-gpu test-lowest test-newest coverage benchmark

demo: $(INSTALLED)
	$(BIN)/accelerate launch --config_file launch/one_device.yaml -m tuning_data train recipes/sft.yaml

test: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/$(PYTEST)

# Without a GPU, every one of these tests would be skipped, and that would look like a pass.
test-gpu: $(INSTALLED)
	$(BIN)/python -c "import sys, torch; torch.cuda.is_available() or sys.exit('torch finds no CUDA device.')"
	CUDA_VISIBLE_DEVICES=$${CUDA_VISIBLE_DEVICES:-0} $(BIN)/pytest -m gpu

# The two ends of the version ranges in pyproject.toml, each in an environment of its own.
test-lowest: RESOLUTION := lowest-direct
test-newest: RESOLUTION := highest
test-lowest test-newest: test-%: $(INSTALLED)
	$(BIN)/uv venv --clear --python $(BIN)/python .venv-$*
	$(BIN)/uv pip install --quiet --python .venv-$* --resolution $(RESOLUTION) --editable ".[dev]"
	.venv-$*/bin/$(PYTEST)

coverage: $(INSTALLED)
	$(BIN)/coverage erase
	$(BIN)/coverage run -m $(PYTEST)
	$(BIN)/coverage combine --quiet
	$(BIN)/coverage report

benchmark: $(INSTALLED)
	$(BIN)/python -m benchmarks

# Python compiles the modules that are imported. Compiling all the others would add a minute.
$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable ".[dev]"
	touch $@
