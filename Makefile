# Every target sets up .venv first if need be. Options:
#   PYTHON=python3.12   the Python to build .venv from (3.11 or newer)
#   TORCH=gpu           install torch's default build, with CUDA on Linux, instead of the CPU one
#   ARGS="--data cwru"  passed on to `faultlib run`, `faultlib tables` or pytest
#   BENCH="wsc reading" runs only these files of benchmarks/
# In the activated conda environment of environment.yml, no .venv is made.

PYTHON ?= python3
TORCH ?= cpu

ifneq ($(and $(CONDA_PREFIX),$(wildcard $(CONDA_PREFIX)/bin/faultlib)),)
BIN := $(CONDA_PREFIX)/bin
else
BIN := .venv/bin
endif
STAMP := $(BIN)/.faultlib-

.PHONY: run lab test test-floors lint docs bench scores pretrain ablation tables clean

run: $(STAMP)core
	$(BIN)/faultlib run $(ARGS)

tables: $(STAMP)core
	$(BIN)/faultlib tables $(ARGS)

# The variables have glibc keep freed scratch memory, as the faultlib command does.
lab: $(STAMP)core
	MALLOC_MMAP_THRESHOLD_=33554432 MALLOC_TRIM_THRESHOLD_=67108864 \
	  $(BIN)/jupyter lab notebooks $(ARGS)

# Two workers of one thread each finish sooner than one of two.
test: $(STAMP)dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist loadgroup $(ARGS)

# Runs the tests with every direct dependency at its lower bound, which needs Python 3.11 or 3.12.
# Those versions' own deprecated calls are not errors.
test-floors:
	$(PYTHON) -m venv --clear .venv-floors
	.venv-floors/bin/python -m pip install --quiet uv playwright pytest pytest-xdist
	.venv-floors/bin/uv pip install --python .venv-floors --resolution lowest-direct \
	  $(if $(filter cpu,$(TORCH)),--torch-backend cpu) -e '.[cluster,datasets,figures]'
	OMP_NUM_THREADS=1 .venv-floors/bin/python -m pytest -n 2 --dist loadgroup \
	  -W ignore::DeprecationWarning $(ARGS)

lint: $(STAMP)dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Writes docs/api.md from the docstrings.
docs: $(STAMP)core
	$(BIN)/python docs/generate_api.py

BENCH ?= reading wsc diagnosis survey learning widgets notebooks training
bench: $(STAMP)bench .venv-peers/ready
	for name in $(BENCH); do $(BIN)/python benchmarks/$$name.py || exit; done

scores: $(STAMP)core .venv-peers/ready
	$(BIN)/python benchmarks/verdicts.py
	$(BIN)/python benchmarks/scores.py
	$(BIN)/python benchmarks/relabeling.py
	$(BIN)/python benchmarks/transfer.py

# Trains faultlib/models/cyclicnet.safetensors anew, on a GPU if there is one.
pretrain: $(STAMP)core
	$(BIN)/python -m faultlib.models.pretraining $(ARGS)

ablation: $(STAMP)core
	$(BIN)/python benchmarks/ablation.py $(ARGS)

# These two peers need an older numpy and pandas.
.venv-peers/ready:
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/python -m pip install --quiet aeon openconmo
	@touch $@

# Reports and finished grid cells in runs/ stay.
clean:
	rm -rf .mypy_cache .pytest_cache .ruff_cache notebooks/.faultlib-cache/*.safetensors runs/*/cache

# A bare `pip install torch` brings several GB of CUDA on Linux. So try a wheel that is already on
# this machine, then PyTorch's CPU index.
$(STAMP)core: pyproject.toml
	@test -x $(BIN)/python || { \
	  $(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
	    { echo "faultlib needs Python 3.11 or newer. Try: make PYTHON=python3.12"; exit 1; }; \
	  $(PYTHON) -m venv .venv; }
ifeq ($(TORCH),cpu)
	@$(BIN)/python -m pip install --quiet --no-index --no-deps torch 2>/dev/null || \
	  test "$$(uname)" != Linux || \
	  $(BIN)/python -m pip install --no-deps --index-url https://download.pytorch.org/whl/cpu torch || \
	  echo "PyTorch's CPU index did not answer, so its default build will be installed."
endif
	$(BIN)/python -m pip install --quiet -e .
	@touch $@

$(STAMP)dev $(STAMP)bench: $(STAMP)%: $(STAMP)core
	$(BIN)/python -m pip install --quiet -e '.[$*]'
	@touch $@
