MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
PYTHON ?= python3
BIN := .venv/bin
NATIVE := $(shell find benchmarks csrc tests -name '*.h' -o -name '*.cpp')
# PyTorch, which only the tests use, is large, so they and the server are set up separately.
SERVER := .venv/server.stamp
DEVELOPER := .venv/developer.stamp
# Each core has a worker, so a library's own threads would only spin on another's core.
PYTEST := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 OMP_WAIT_POLICY=passive $(BIN)/pytest -n logical
# Or each of the many processes that the tests start would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-system lint format

run: $(SERVER)
	$(BIN)/plancha serve $(MODEL) $(ARGS)

test: $(DEVELOPER)
	$(PYTEST) --dist worksteal --ignore tests/system $(ARGS)

# A file's tests share builds and servers, so they stay on one worker.
test-system: $(DEVELOPER)
	$(PYTEST) --dist loadfile --timeout 1200 --durations 10 tests/system $(ARGS)

lint: $(DEVELOPER)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

format: $(DEVELOPER)
	$(BIN)/ruff format
	$(BIN)/ruff check --fix
	$(BIN)/clang-format -i $(NATIVE)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

$(SERVER): pyproject.toml CMakeLists.txt $(shell find csrc -type f) | $(BIN)/pip
	$(BIN)/pip install --editable .
	touch $@

$(DEVELOPER): pyproject.toml CMakeLists.txt $(shell find csrc -type f) | $(BIN)/pip
	$(BIN)/pip install --editable '.[dev]'
	touch $@ $(SERVER)
