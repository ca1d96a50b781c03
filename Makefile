PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
PYTEST := $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal

.PHONY: run install test test-slow lint check-install bench bench-cache bench-peers soak limits constraints

run: .venv/core
	@$(BIN)/python scripts/run.py $(ARGS)

install: .venv/all

test: .venv/all node-modules
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: .venv/all node-modules
	$(PYTEST) -m slow $(ARGS)

lint: .venv/all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

check-install: .venv/all
	$(BIN)/python -m scripts.check_install $(ARGS)

bench: .venv/all
	$(BIN)/python -m benchmarks.overhead $(ARGS)

bench-cache: .venv/all
	$(BIN)/python -m benchmarks.replay ../shared/data/conversations $(ARGS)

# LiteLLM gets all of its `proxy` extra but the enterprise package, which is not open source.
bench-peers:
	$(PYTHON) -m venv .peers/tensorzero && .peers/tensorzero/bin/pip install --quiet tensorzero==2026.6.0 openai
	$(PYTHON) -m venv .peers/litellm && .peers/litellm/bin/pip install --quiet litellm==1.114.1
	sed -n "/enterprise/d; s/^Requires-Dist: \(.*\)extra == 'proxy'$$/\1python_version > '3'/p" \
	  .peers/litellm/lib/*/site-packages/litellm-*/METADATA > .peers/litellm/proxy.txt
	.peers/litellm/bin/pip install --quiet --requirement .peers/litellm/proxy.txt
	$(PYTHON) -m venv .peers/fastmcp && .peers/fastmcp/bin/pip install --quiet fastmcp==4.2.12 uvloop httptools
	npm install --silent --ignore-scripts --prefix .peers/portkey @portkey-ai/gateway@1.15.2

soak: .venv/all
	$(BIN)/python -m benchmarks.soak $(ARGS)

limits: .venv/all
	$(BIN)/python -m benchmarks.limits $(ARGS)

# Pins what .venv holds. To upgrade a package, install its new version there first.
constraints:
	{ echo '# The versions that CI tests. `make constraints` writes this file.'; \
	  $(BIN)/python -m pip list --format freeze --exclude toolway --exclude pip | sed 's/+cpu$$//'; } > constraints.txt

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Toolway needs Python 3.11 or later; set PYTHON.")'
	$(PYTHON) -m venv .venv

.venv/core: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable '.[data]'
	@$(BIN)/python -m compileall -q gateway retrieval
	@touch $@

.venv/all: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable '.[data,local,rag,otel,dev]'
	@$(BIN)/python -m compileall -q gateway retrieval
	@touch .venv/core $@

# Without npm, the tests that need Node skip.
.PHONY: node-modules
node-modules: $(if $(shell command -v npm),tests/node/node_modules/.package-lock.json)

tests/node/node_modules/.package-lock.json: tests/node/package-lock.json
	cd tests/node && npm ci --silent --no-audit --no-fund
