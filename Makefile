PYTHON ?= python3
SGLANG_PYTHON ?= python3.12
BIN := .venv/bin

.PHONY: install demo serve test test-sglang lint

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev,langchain,llama-index]'
	touch $@

demo: install
	$(BIN)/ragcache demo

serve: install
	$(BIN)/ragcache serve --demo --kb .demo

test: lint
	$(BIN)/pytest

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# SGLang needs an older Python and its own torch, so it gets an environment of its own (6 GB).
.venv-sglang/installed: tests/sglang/requirements.txt tests/sglang/cpu_platform/pyproject.toml pyproject.toml
	$(SGLANG_PYTHON) -m venv .venv-sglang
	.venv-sglang/bin/pip install --quiet torch==2.15.0 torchvision==0.29.2
	.venv-sglang/bin/pip install --quiet --no-deps -r tests/sglang/requirements.txt -e tests/sglang/cpu_platform -e .
	touch $@

test-sglang: install .venv-sglang/installed
	$(BIN)/pytest tests/sglang tests/server/test_docker_gpu.py
