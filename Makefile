VENV := .venv
BIN := $(VENV)/bin
CLIENTS := $(VENV)/clients
DEPLOY := $(VENV)/deploy
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
RECENT := import sys; sys.exit(sys.version_info < (3, 11))
SITE := import sysconfig; print(sysconfig.get_path("purelib"))
# A plain path in a .pth file would skip that folder's own .pth files, one of which finds the compiled kernels.
ADD_SITE := import sysconfig; print("import site; site.addsitedir(%r)" % sysconfig.get_path("purelib"))
PYTHON ?= $(shell for python in python3 python3.14 python3.13 python3.12 python3.11; do \
	$$python -c '$(RECENT)' 2>/dev/null && echo $$python && break; done)
COMPILER := $(if $(filter default,$(origin CXX)),c++,$(CXX))

# Folders are listed too, so that deleting a file also rebuilds.
NATIVE := $(shell find native -not -name '.*')
# An editable install remembers each module's file, which goes stale when a module becomes a package.
PACKAGES := $(shell find src -name __init__.py)
# A file's tests share servers, so they stay in one process. More than four would only fight over the cores.
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

export PATH := $(CURDIR)/$(BIN):$(PATH)

fail = { echo "headrace: $(1)" >&2; exit 1; }

.PHONY: serve install test test-browser test-clients test-cuda test-deploy test-install test-llama-cpp
.PHONY: test-smollm3 test-templates bench-cuda soak sanitize lint format docs bench
.NOTPARALLEL:

# make serve MODEL=Qwen/Qwen3-0.6B ARGS='--port 8000'
serve: install
	@exec $(BIN)/headrace serve --model-path "$(or $(MODEL),HuggingFaceTB/SmolLM2-360M-Instruct)" $(ARGS)

install: $(VENV)/.installed

test: install $(VENV)/.dev-installed
	$(PYTEST) $(ARGS)

# On a GPU if there is one, else in Triton's interpreter. QUICK=1 runs the part that CI does.
test-cuda: install $(VENV)/.cuda-installed
	$(if $(QUICK),$(PYTEST) -m 'not slow',$(BIN)/pytest) tests/backends/cuda $(ARGS)

bench-cuda: install $(VENV)/.cuda-installed
	@$(BIN)/python -m benchmarks.cuda

# These are about the CPU, even on a machine that has a GPU.
test test-deploy test-install soak bench: export CUDA_VISIBLE_DEVICES :=

test-clients: install $(CLIENTS)/.installed $(CLIENTS)/.npm-installed $(CLIENTS)/bin/grpcurl
	$(BIN)/pytest -m '' tests/clients $(ARGS)

test-llama-cpp: install $(VENV)/.llama-cpp-installed
	$(BIN)/pytest -m llama_cpp tests/llama_cpp $(ARGS)

test-templates: install $(VENV)/.dev-installed
	$(PYTEST) -m templates tests/templates $(ARGS)

test-smollm3: install $(VENV)/.dev-installed
	$(BIN)/pytest -m smollm3 tests/e2e/test_smollm3.py $(ARGS)

test-browser: install $(VENV)/.browser-installed
	$(BIN)/pytest -m browser tests/browser $(ARGS)

test-deploy: install $(VENV)/.deploy-installed $(DEPLOY)/.installed
	@command -v prometheus >/dev/null && command -v promtool >/dev/null || \
		$(call fail,Prometheus and promtool are needed. On Debian or Ubuntu: sudo apt install prometheus)
	PATH="$$PATH:$(CURDIR)/$(DEPLOY)/bin" $(BIN)/pytest -m 'not install' tests/deploy $(ARGS)

test-install: install $(VENV)/.deploy-installed
	@test "$$(uname -m)" != x86_64 || command -v qemu-x86_64 >/dev/null || \
		$(call fail,qemu-x86_64 is needed. On Debian or Ubuntu: sudo apt install qemu-user)
	$(BIN)/pytest -m install tests/deploy $(ARGS)

soak: install $(VENV)/.dev-installed
	$(BIN)/python -m tests.sim.simulate --requests 1000000
	$(BIN)/python -m tests.soak.overload --seconds 600
	$(BIN)/python -m tests.soak.kills --seconds 300
	$(BIN)/pytest -m soak tests/e2e tests/runner/distributed tests/features/documents

# Python is not instrumented, so GCC's runtime is preloaded. The C++ one comes too, or a throw would abort.
sanitize: install $(VENV)/.dev-installed
	cmake -S native -B build/sanitize -G Ninja -DHEADRACE_SANITIZE=ON -DCMAKE_CXX_COMPILER=g++ \
		-DPython_EXECUTABLE=$(CURDIR)/$(BIN)/python
	cmake --build build/sanitize
	LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" ASAN_OPTIONS=detect_leaks=0 \
		$(BIN)/python -m tests.support.with_native build/sanitize/_native.*.so --capture=sys tests/backends/cpu $(ARGS)

lint: install $(VENV)/.dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

format: $(VENV)/.dev-installed
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

docs: install
	@$(BIN)/python -m tools.docs

# make bench ARGS='--bits 16 --workloads solo batch --rounds 1'
bench: install $(VENV)/.dev-installed
	@$(BIN)/python -m benchmarks.compare $(ARGS)

$(BIN)/pip:
	@$(or $(PYTHON),false) -c '$(RECENT)' 2>/dev/null || \
		$(call fail,Python 3.11 or newer is needed. Install it or name it with PYTHON=/path/to/python.)
	@$(PYTHON) -c 'import ensurepip; import venv' 2>/dev/null || \
		$(call fail,Python's venv module is missing. On Debian or Ubuntu: sudo apt install python3-venv)
	@echo "Creating $(VENV)"
	@$(PYTHON) -m venv $(VENV)

# The build tools stay in the environment, so that a change in native/ recompiles only what it touches.
$(VENV)/.installed: pyproject.toml $(NATIVE) $(PACKAGES) | $(BIN)/pip
	@command -v $(firstword $(COMPILER)) >/dev/null || \
		$(call fail,A C++ compiler is needed. On Debian or Ubuntu: sudo apt install g++; on macOS: xcode-select --install)
	@test -f "$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("include"))')/Python.h" || \
		$(call fail,Python's headers are missing. On Debian or Ubuntu: sudo apt install python3-dev)
	@echo "Installing Headrace and building its kernels"
	@$(PIP) --constraint requirements-dev.txt cmake ninja nanobind scikit-build-core
	@$(PIP) --constraint requirements-dev.txt --no-build-isolation --editable .
	@touch $@

$(VENV)/.dev-installed: requirements-dev.txt | $(BIN)/pip
	@echo "Installing the development dependencies"
	@$(PIP) --requirement requirements-dev.txt
	@touch $@

$(VENV)/.cuda-installed: requirements-cuda.txt | $(VENV)/.dev-installed
	@echo "Installing Triton"
	@$(PIP) --requirement requirements-cuda.txt
	@touch $@

$(VENV)/.browser-installed: requirements-browser.txt | $(VENV)/.dev-installed
	@echo "Installing Playwright"
	@$(PIP) --requirement requirements-browser.txt
	@touch $@

$(VENV)/.deploy-installed: requirements-deploy.txt | $(VENV)/.dev-installed
	@$(PIP) --constraint requirements-dev.txt --requirement requirements-deploy.txt
	@touch $@

$(VENV)/.llama-cpp-installed: requirements-llama-cpp.txt | $(VENV)/.dev-installed
	@$(PIP) --requirement requirements-llama-cpp.txt
	@touch $@

$(DEPLOY)/.installed: | $(BIN)/pip
	@conda=$$(command -v micromamba || command -v conda) || \
		$(call fail,micromamba or conda is needed to install kustomize.); \
	echo "Installing kustomize" && \
	"$$conda" create --quiet --yes --prefix "$(CURDIR)/$(DEPLOY)" --override-channels --channel conda-forge \
		kustomize
	@touch $@

# Heavy clients get an environment of their own. It sees through to the main one, so PyTorch is installed once.
$(CLIENTS)/.installed: requirements-clients.txt $(VENV)/.dev-installed
	@echo "Installing the clients"
	@$(BIN)/python -m venv $(CLIENTS)
	@$(BIN)/python -c '$(ADD_SITE)' > "$$($(CLIENTS)/bin/python -c '$(SITE)')/main.pth"
	@$(CLIENTS)/bin/python -m pip install --quiet --disable-pip-version-check --requirement requirements-clients.txt
	@touch $@

$(CLIENTS)/bin/grpcurl: | $(CLIENTS)/.installed
	@if found=$$(command -v grpcurl); then ln -sf "$$found" $@; \
	elif conda=$$(command -v micromamba || command -v conda); then \
		echo "Installing grpcurl" && \
		"$$conda" create --quiet --yes --prefix "$(CURDIR)/$(VENV)/grpcurl" --override-channels --channel conda-forge grpcurl && \
		ln -sf ../../grpcurl/bin/grpcurl $@; \
	else $(call fail,grpcurl is needed. Put it on PATH (https://github.com/fullstorydev/grpcurl) or install micromamba.); fi

$(CLIENTS)/bin/node: | $(CLIENTS)/.installed
	@if node -e 'process.exit(Number(parseInt(process.versions.node) < 22))' 2>/dev/null; then \
		ln -sf "$$(node -p process.execPath)" $@; \
	elif conda=$$(command -v micromamba || command -v conda); then \
		echo "Installing Node.js" && \
		"$$conda" create --quiet --yes --prefix "$(CURDIR)/$(CLIENTS)/node" --override-channels --channel conda-forge nodejs=24 && \
		ln -sf ../node/bin/node $@; \
	else $(call fail,Node.js 22 or newer is needed. Put it on PATH or install micromamba.); fi

# The only install script that runs is Claude Code's, which links its program into place.
$(CLIENTS)/.npm-installed: tests/clients/package.json | $(CLIENTS)/bin/node
	@echo "Installing the clients from npm"
	@cp $< $(CLIENTS)
	@PATH="$(CURDIR)/$(CLIENTS)/node/bin:$$PATH" npm install --prefix $(CLIENTS) \
		--loglevel error --ignore-scripts --no-audit --no-fund --no-package-lock
	@$(CLIENTS)/bin/node $(CLIENTS)/node_modules/@anthropic-ai/claude-code/install.cjs
	@touch $@
