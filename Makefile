# The targets require only make and Python 3.14 or later, except that `test-clients` and `lint-clients` also require
# Node.js 26, Java 25 and Maven 3.10. ARGS is passed to the target's command.
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
INSTALL_TESTS := $(addprefix tests/e2e/deployment/,test_installation.py test_client_installation.py test_restore.py)

# Interpreter arguments that print its path if it is 3.14 or later, and fail otherwise.
PROBE := -c 'import os, sys; sys.exit(1) if sys.version_info < (3, 14) else print(os.path.realpath(sys.executable))'
# 3.14 is preferred because onnxruntime has no 3.15 build. Each candidate is executed, because a pyenv shim can exist
# and fail. It is executed in /, where pyenv does not read this project's .python-version.
CANDIDATES := python3.14 'PYENV_VERSION=3.14 python3.14' python3 python3.15 'PYENV_VERSION=3.15 python3.15'
PYTHON ?= $(or \
	$(shell cd / && for candidate in $(CANDIDATES); do env $$candidate $(PROBE) 2> /dev/null && break; done), \
	$(error Python 3.14 or later was not found on PATH. Install it, or run make with PYTHON=/path/to/python))

ALL_EXTRAS := dev,embeddings
DEV_EXTRAS = $(if $(filter 3.14.%,$(shell $(BIN)/python --version)),$(ALL_EXTRAS),dev)

# The tests start hundreds of processes. Without cached bytecode, each would recompile the source.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: up example test test-unit test-install test-clients lint lint-clients openapi bench chaos constraints

up: $(VENV)/.run
	$(BIN)/turnkeep up $(ARGS)

# The example chat app, against the running `make up`.
example: $(VENV)/.run
	$(BIN)/python examples/chat/app.py $(ARGS)

test: $(VENV)/.dev
	$(BIN)/pytest --numprocesses=2 --dist=worksteal -rs $(addprefix --ignore=,$(INSTALL_TESTS) tests/clients) $(ARGS)

test-unit: $(VENV)/.dev
	$(BIN)/pytest tests/unit -rs $(ARGS)

# Installs a wheel and a git URL into new virtual environments, and restores a backup. Too slow for `make test`.
test-install: $(VENV)/.dev
	$(BIN)/pytest $(INSTALL_TESTS) $(ARGS)

test-clients: $(VENV)/.dev node_modules/.package-lock.json
	$(BIN)/pytest tests/clients $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# All TypeScript, JavaScript, CSS and Java. The Java compiler runs Error Prone and NullAway.
lint-clients: node_modules/.package-lock.json
	npm run lint
	mvn --batch-mode --no-transfer-progress --file clients/java spotless:check test-compile

openapi: $(VENV)/.dev
	$(BIN)/python -m tests.support.openapi $(ARGS)

bench: $(VENV)/.dev
	$(BIN)/python -m bench $(ARGS)

chaos: $(VENV)/.dev
	$(BIN)/python -m tests.chaos $(ARGS)

# Pins the newest versions that pyproject.toml allows.
constraints:
	$(PYTHON) -m venv --clear .venv-constraints
	.venv-constraints/bin/pip install --quiet --editable '.[$(ALL_EXTRAS)]'
	.venv-constraints/bin/pip freeze --exclude-editable > constraints.txt
	rm -r .venv-constraints

node_modules/.package-lock.json: package-lock.json
	npm ci

# Recreates a virtual environment whose interpreter is missing or older than 3.14.
ifeq ($(shell $(BIN)/python $(PROBE) 2> /dev/null),)
.PHONY: $(BIN)/pip
endif
$(BIN)/pip:
	$(PYTHON) -m venv $(if $(wildcard $(VENV)/pyvenv.cfg),--clear) $(VENV)

$(VENV)/.run: pyproject.toml constraints.txt $(BIN)/pip
	@echo "Installing Turnkeep into $(VENV)"
	@$(INSTALL) --only-binary onnxruntime,tokenizers --editable '.[embeddings]' 2> /dev/null || { \
		echo "The embeddings extra could not be installed for this Python or platform, so search uses only keywords"; \
		$(INSTALL) --editable .; }
	@touch $@

$(VENV)/.dev: pyproject.toml constraints.txt $(BIN)/pip
	@echo "Installing Turnkeep with the extras [$(DEV_EXTRAS)] into $(VENV)"
	@$(INSTALL) --editable '.[$(DEV_EXTRAS)]'
	@touch $@ $(VENV)/.run
