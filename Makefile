# Each target first sets up a virtual environment with what it needs. A GPU is used when there is one.
PYTHON ?= python3
VENV ?= .venv
# Versions to hold the install to, as in `make test PINS=torch==2.11.0`
PINS ?=
PYTEST_ARGS ?=
# The release for `make test-vllm`. It must be one for the PyTorch in VENV.
VLLM ?= 0.35.0

# The pins are part of the stamp's name, so that other pins install again.
STAMP := $(VENV)/.installed-$(firstword $(shell echo '$(PINS)' | cksum))

# Modules are byte-compiled at their first import, not at install. Unless that is kept, each process pays for PyTorch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-vllm lint

demo: $(STAMP)-example
	$(VENV)/bin/python examples/llama.py

test: $(STAMP)-dev
	$(VENV)/bin/python -m pytest -n auto --maxprocesses 8 --dist worksteal $(PYTEST_ARGS)

# vLLM goes into an environment on top of VENV, without the gigabytes of GPU libraries that it asks for.
test-vllm: $(STAMP)-dev
	$(VENV)/bin/python -m venv --without-pip $(VENV)-vllm
	realpath $(VENV)/lib/*/site-packages >$$(echo $(VENV)-vllm/lib/*/site-packages)/base.pth
	$(VENV)-vllm/bin/python -m pip install --quiet --no-compile --requirement tests/vllm_backend/requirements.txt
	$(VENV)-vllm/bin/python -m pip install --quiet --no-compile --no-deps vllm==$(VLLM)
	CUDA_VISIBLE_DEVICES= $(VENV)-vllm/bin/python -m pytest tests/vllm_backend $(PYTEST_ARGS)

lint: $(STAMP)-dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/clang-format --dry-run --Werror $(shell find csrc -name "*.cu" -o -name "*.cuh")
	$(VENV)/bin/mypy

$(STAMP)-example $(STAMP)-dev: $(STAMP)-%: pyproject.toml setup.py | $(VENV)/bin/pip
	$(VENV)/bin/python -m pip install --no-compile --editable '.[$*]' $(foreach pin,$(PINS),'$(pin)')
	rm -f $(VENV)/.installed-*-$*
	touch $@

$(VENV)/bin/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: set PYTHON")'
	$(PYTHON) -m venv $(VENV)
