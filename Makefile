PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Pythons for the benchmarks' larger peers, which are left out where they are not installed.
UCXX ?= $(BIN)/python
ENGINES ?= $(BIN)/python
# Runs a command with loopback alone, since some of those peers listen on every address.
ALONE := unshare --map-root-user --net sh -c 'ip link set lo up && exec "$$@"' -
NATIVE := $(shell find rdmacm_core plugins -path '*/native/*' \( -name '*.[ch]' -o -name build.py \))

# The tests start hundreds of Pythons, which would each compile the library.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo docs test test-adapters test-burst test-gpu test-network test-released test-slow test-lab test-pydantic test-pythons test-rails test-torch test-torch-newest test-asan test-tsan lint native bench soak

demo: $(VENV)/.built
	$(BIN)/rdmacm demo

test: $(VENV)/.built $(VENV)/.extra-test
	$(BIN)/pytest $(ARGS)

test-burst test-network test-released test-slow: test-%: $(VENV)/.built $(VENV)/.extra-test
	$(BIN)/pytest -m '$* and not rails and not lab' $(ARGS)

# It skips, and says why, unless the environment has a CUDA build of torch and the host a GPU.
test-gpu: $(VENV)/.built $(VENV)/.extra-test
	$(BIN)/pytest -rs -m gpu tests/gpu $(ARGS)

test-adapters: $(VENV)/.built $(VENV)/.extra-test
	$(BIN)/pytest -m 'adapters and not rails' tests/kernel $(ARGS)

test-lab: $(VENV)/.built $(VENV)/.extra-test
	$(BIN)/pytest -m 'lab and not torch and not slow' tests/lab $(ARGS)

# The oldest that pyproject.toml allows, and one that cannot dump a model until it is built.
test-pydantic: test-pydantic-2.9.0 test-pydantic-2.11.0

test-pydantic-%: $(VENV)/.built $(VENV)/.extra-test
	$(BIN)/pip install -q --disable-pip-version-check --upgrade --target build/pydantic-$* pydantic==$* pydantic-settings
	PYTHONPATH=$(abspath build/pydantic-$*) $(BIN)/pytest tests/config $(ARGS)

# The oldest that pyproject.toml allows, and the newest that there is.
test-pythons: test-python-3.11 test-python-3.15

test-python-%:
	tests/on-conda $* $(ARGS)

test-rails: $(VENV)/.built $(VENV)/.extra-test
	$(BIN)/pytest -m 'rails and not slow' $(ARGS)

test-torch: $(VENV)/.built $(VENV)/.extra-test $(VENV)/.extra-test-torch
	$(BIN)/pytest -m 'torch and not lab' $(ARGS)

# It leaves out what only repeats a case with another number of ranks.
test-torch-newest: $(VENV)/.built $(VENV)/.extra-test build/torch-2.14.1
	PYTHONPATH=$(abspath build/torch-2.14.1) \
		$(BIN)/pytest -m 'torch and not lab' tests/torch -k 'not 2ranks and not 4ranks' $(ARGS)

build/torch-%: | $(BIN)/python
	rm -rf $@.part
	$(BIN)/pip install -q --disable-pip-version-check --no-compile --target $@.part torch==$*
	mv $@.part $@

# ruff lays out the signatures, and is looked for on the PATH.
docs: $(VENV)/.built $(VENV)/.extra-test $(VENV)/.extra-lint $(VENV)/.extra-docs
	PATH="$(abspath $(BIN)):$$PATH" mkdocs build
	$(BIN)/pytest -m docs tests/docs

lint: $(VENV)/.built $(VENV)/.extra-test $(VENV)/.extra-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@$(BIN)/clang-format --dry-run --Werror $(filter %.c %.h,$(NATIVE)) $(shell find fuzz tests -name '*.[ch]')
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

test-asan test-tsan: test-%: $(VENV)/.built $(VENV)/.extra-test
	tests/sanitize $* $(abspath $(BIN))/python $(ARGS)

soak: $(VENV)/.built $(VENV)/.extra-test
	$(BIN)/python -m tests.soak --seconds 600 $(ARGS)

bench: $(VENV)/.built $(VENV)/.extra-test $(VENV)/.extra-bench $(VENV)/.extra-test-torch
	$(BIN)/python bench/compare.py --plot docs/using/speed.png --ucxx-python $(UCXX) $(ARGS)
	$(BIN)/python bench/scaling.py
	$(BIN)/python bench/handshake.py
	$(ALONE) $(BIN)/python bench/transfers.py --engines-python $(ENGINES)
	$(ALONE) $(BIN)/python bench/shared_memory.py --ucxx-python $(UCXX) --engines-python $(ENGINES)
	$(BIN)/python bench/iwarp_qp.py
	$(BIN)/python bench/lossy_link.py
	$(BIN)/python bench/lossy_link.py --message 16 --mtus 1500
	$(BIN)/python bench/dask_transfer.py
	$(BIN)/python bench/dask_transfer.py --transport shm
	$(BIN)/python -m bench.rails
	$(BIN)/python bench/streams.py
	$(BIN)/python bench/torch_all_reduce.py
	$(BIN)/python bench/agent.py
	$(BIN)/python bench/weight_sync.py

native:
	RDMACM_BUILD_ONLY=$(ONLY) $(BIN)/python setup.py -q build_ext --inplace --force

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.built: pyproject.toml setup.py $(NATIVE) | $(BIN)/python
	$(BIN)/pip install -q --disable-pip-version-check -e .
	touch $@

$(VENV)/.extra-%: pyproject.toml | $(VENV)/.built
	$(BIN)/python -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["optional-dependencies"]["$*"], sep="\n")' > $@.txt
	$(BIN)/pip install -q --disable-pip-version-check -r $@.txt
	touch $@

include fuzz/fuzz.mk
