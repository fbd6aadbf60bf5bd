MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
PYTHON ?= python3
BIN := .venv/bin
NATIVE := $(shell find csrc tests -name '*.h' -o -name '*.cpp')
# PyTorch, which only the tests use, is large, so they and the server are set up separately.
SERVER := .venv/server.stamp
DEVELOPER := .venv/developer.stamp

.PHONY: run test test-system lint format

run: $(SERVER)
	$(BIN)/plancha serve $(MODEL) $(ARGS)

test: $(DEVELOPER)
	$(BIN)/pytest --ignore tests/system $(ARGS)

# PyTorch's idle threads would otherwise spin on the core that the other worker needs.
test-system: $(DEVELOPER)
ifdef ARGS
	$(BIN)/pytest tests/system $(ARGS)
else
	OMP_WAIT_POLICY=passive $(BIN)/pytest tests/system -m parallel -n 2 --dist loadfile --durations 10
	$(BIN)/pytest tests/system -m "not parallel"
endif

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
