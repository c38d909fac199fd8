VERSION := $(shell cat .python-version)
PYTHON ?= python$(VERSION)
VENV ?= .venv
BIN = $(VENV)/bin
# The tested versions, so that a new release elsewhere cannot break an install.
INSTALL = $(BIN)/python -m pip install -c constraints.txt
IS_RIGHT_PYTHON = -c 'import sys; sys.exit("%d.%d" % sys.version_info[:2] != "$(VERSION)")'
REQUIRE_PYTHON = $(PYTHON) $(IS_RIGHT_PYTHON) 2>/dev/null || { \
	echo "This project needs Python $(VERSION), and '$(PYTHON)' is missing or another version."; \
	echo "Get it from python.org, or with 'uv python install $(VERSION)' or 'pyenv install $(VERSION)'."; \
	echo "If it is not on your PATH, run: make PYTHON=/path/to/python$(VERSION)"; \
	exit 1; } >&2

.PHONY: demo test lint bench gpu-check install dev constraints

demo: install
	$(BIN)/faircal demo

test: dev
	$(BIN)/python -m pytest $(ARGS)

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The GPU tests run first where there is a GPU. These two variables would slow the peers' numpy.
bench: dev
	$(BIN)/python -m pytest -q -m gpu
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m benchmarks $(ARGS)

# Uses $(VENV), unless an interpreter is given: make gpu-check PYTHON=python3
HAS_GIVEN_PYTHON = $(filter command,$(origin PYTHON))
gpu-check: $(if $(HAS_GIVEN_PYTHON),,dev)
	$(if $(HAS_GIVEN_PYTHON),$(PYTHON),$(BIN)/python) -m benchmarks.gpu_check $(ARGS)

install: $(VENV)/.installed
dev: $(VENV)/.dev

# An environment of another Python is made afresh.
$(VENV)/.installed: pyproject.toml constraints.txt .python-version
	@$(BIN)/python $(IS_RIGHT_PYTHON) 2>/dev/null || { $(REQUIRE_PYTHON); \
		$(PYTHON) -m venv $(if $(wildcard $(VENV)/pyvenv.cfg),--clear) $(VENV); }
	$(INSTALL) -e .
	touch $@

# insightface's own requirements would put the CPU onnxruntime over the GPU one.
$(VENV)/.dev: $(VENV)/.installed
	$(INSTALL) -e ".[dev]"
	$(INSTALL) --no-deps insightface
	touch $@

# Pins the latest releases that go together. Run `make test` before you commit them.
constraints:
	@$(REQUIRE_PYTHON)
	$(PYTHON) -m venv --clear build/latest
	build/latest/bin/python -m pip install -e ".[dev]"
	build/latest/bin/python -m pip install --no-deps insightface
	build/latest/bin/python -m pip list --format=freeze --exclude-editable --exclude pip \
		> build/constraints.txt
	mv build/constraints.txt constraints.txt
	rm -r build/latest
