PYTHON ?= python3
BIN := .venv/bin
SOURCES := setup.py $(wildcard csrc/*.* csrc/kernels/*.*)
PIP := $(BIN)/pip install --quiet --constraint constraints.txt
LIBRARY := gpt3dist/ops/native/libgpt3dist.so
ARGS ?= --tp 8
WORKERS ?= 2

.PHONY: install run test test-wheel lint sanitize test-neon clean again

install: .venv/installed

run: .venv/installed
	$(BIN)/python tools/generate.py $(ARGS)

test: .venv/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses $(WORKERS) --dist loadfile --no-loadscope-reorder

test-wheel: .venv/installed-dev
	tests/wheel/run $(BIN)/python

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	@"$(PYTHON)" -c 'import sys; sys.version_info >= (3, 11) or sys.exit("gpt3dist needs Python 3.11 or newer; name one with `make PYTHON=python3.12`")'
	"$(PYTHON)" -m venv .venv

# pip succeeds without the kernels, so an old library goes first and a missing one is tried again.
.venv/installed: pyproject.toml constraints.txt $(SOURCES) $(if $(wildcard $(LIBRARY)),,again) | $(BIN)/pip
	@echo "Installing into .venv and compiling the kernels; the first time takes a few minutes." >&2
	@rm -f $(LIBRARY)
	$(PIP) --editable .
	$(BIN)/python -m compileall -q gpt3dist
	@test -f $(LIBRARY) || echo "warning: the kernels were not built, and need g++ 11 or newer; '$(BIN)/pip install -v -e .' shows why" >&2
	@touch $@

# The extras' packages by themselves, so that the kernels are not compiled a second time. The
# evaluation harness is large, and its tests are opt-in.
# Triton is pinned here and not in constraints.txt, because a CUDA build of torch brings its own.
.venv/installed-dev: .venv/installed
	$(BIN)/python -c 'import triton' 2> /dev/null || $(PIP) triton==3.6.0
	$(BIN)/python -c 'import tomllib; extras = tomllib.load(open("pyproject.toml", "rb"))["project"]["optional-dependencies"]; del extras["lm-eval"]; print(*sum(extras.values(), []), sep="\n")' > .venv/extras.txt
	$(PIP) --requirement .venv/extras.txt
	@touch $@

# $(call kernel-tests,NAME,BUILD ENVIRONMENT,PYTHON) runs tests/native on another build of csrc.
define kernel-tests
	$(2) $(BIN)/python setup.py --quiet build --force --build-base build/$(1) --build-lib build/$(1)/lib
	test -f build/$(1)/lib/$(LIBRARY)
	cd build/$(1)/lib && OMP_NUM_THREADS=1 $(3) -m pytest -q --timeout 0 --noconftest $(CURDIR)/tests/native
endef

preload = LD_PRELOAD="$$($(CXX) -print-file-name=$(1)) $$($(CXX) -print-file-name=libstdc++.so)"

sanitize: .venv/installed-dev
	$(call kernel-tests,asan,GPT3DIST_CXXFLAGS="-g1 -fsanitize=address",ASAN_OPTIONS=detect_leaks=0 $(call preload,libasan.so) $(CURDIR)/$(BIN)/python)
	$(call kernel-tests,tsan,GPT3DIST_CXXFLAGS="-g1 -fsanitize=thread",TSAN_OPTIONS=halt_on_error=1 setarch -R env $(call preload,libtsan.so) $(CURDIR)/$(BIN)/python)

# ARM_PYTHON starts an aarch64 Python that has torch, scipy and pytest, for example under qemu.
CROSS := aarch64-linux-gnu-
test-neon: .venv/installed-dev
	$(if $(ARM_PYTHON),,$(error set ARM_PYTHON; see docs/development.md))
	$(call kernel-tests,neon,GPT3DIST_MACHINE=aarch64 CC=$(CROSS)gcc CXX=$(CROSS)g++ LDSHARED="$(CROSS)g++ -shared" LDCXXSHARED="$(CROSS)g++ -shared",$(ARM_PYTHON))

clean:
	rm -rf .venv build dist *.egg-info $(LIBRARY)
