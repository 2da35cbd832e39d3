SHELL := bash -o pipefail
PYTHON ?= python3
JOBS ?= $(shell nproc)
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)

BUILD_PACKAGES := g++ python3-dev python3-venv libcivetweb-dev libcli11-dev libcurl4-openssl-dev \
	libhwy-dev libpugixml-dev libssl-dev libzstd-dev nlohmann-json3-dev
TEST_PACKAGES := libgmock-dev libgtest-dev iproute2 nftables openssl vde-switch \
	vde-wirefilter chromium curl
BENCH_PACKAGES := time xdelta3 zstd
CXX_FILES = $(shell find include src cli python tests examples -name '*.cc' -o -name '*.h' -o -name '*.inc')
STUBGEN := $(BIN)/python -m nanobind.stubgen -q -m weightpulse._core -o

# `setup` and `test` share one build, so neither may change how the library is compiled.
INSTALL := CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) $(BIN)/pip install --quiet --no-build-isolation \
	--no-deps --editable . -Cbuild-dir=build/release \
	-Ccmake.define.WEIGHTPULSE_WERROR=$(if $(CI),ON,OFF)

CLANG_PACKAGES := clang-19 libclang-rt-19-dev
SANITIZE_address := address,undefined,fuzzer-no-link
SANITIZE_thread := thread
SECONDS_EACH ?= 60

.PHONY: setup demo test test-setup lint format dist study bench bench-scale bench-streams fuzz \
	test-checks test-dist test-neon test-network test-sanitizers test-simulation test-vllm clean

setup: .venv/installed
	@scripts/install-packages $(BUILD_PACKAGES)
	@echo "Building weightpulse"
	@$(INSTALL)

.venv/installed: requirements-dev.txt
	@scripts/install-packages $(BUILD_PACKAGES)
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --upgrade pip
	$(BIN)/pip install --quiet --requirement $<
	@touch $@

demo: setup
	$(BIN)/python examples/grpo/train.py $(ARGS)

test-setup: .venv/installed
	@scripts/install-packages $(BUILD_PACKAGES) $(TEST_PACKAGES) $(BENCH_PACKAGES)
	@scripts/install-test-servers
	@echo "Building weightpulse and its tests"
	@$(INSTALL) -Ccmake.define.WEIGHTPULSE_TESTS=ON -Ccmake.define.WEIGHTPULSE_WERROR=ON

test: test-setup
	build/release/tests/weightpulse_tests --gtest_brief=1
	$(MAKE) --no-print-directory lint
	$(BIN)/pytest -q

lint:
	@$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/ruff check --quiet
	$(BIN)/ruff format --quiet --check
	$(STUBGEN) build/_core.pyi && diff build/_core.pyi python/weightpulse/_core.pyi
	$(BIN)/mypy
	@echo clang-tidy
	@printf '%s\n' $(filter-out examples/%,$(filter %.cc,$(CXX_FILES))) | xargs -P $(JOBS) -n 1 \
		$(BIN)/clang-tidy --quiet -p build/release 2>&1 | sed '/warnings\? generated/d'
	@$(BIN)/clang-tidy --quiet examples/cpp/follow.cc -- -std=c++20 -Iinclude 2>/dev/null

format:
	@$(BIN)/clang-format -i $(CXX_FILES)
	$(STUBGEN) python/weightpulse/_core.pyi
	$(BIN)/ruff format --quiet
	$(BIN)/ruff check --quiet --fix

dist: .venv/installed
	@scripts/install-packages $(BUILD_PACKAGES)
	rm -rf dist build/dist
	CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) $(BIN)/python -m build --no-isolation --outdir build/dist
	$(BIN)/auditwheel repair --wheel-dir dist build/dist/*.whl
	cp build/dist/*.tar.gz dist

# Reusing freed memory spares a page fault for each page of every large tensor.
study: setup
	@scripts/install-packages iproute2
	MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=8000000000 PYTHONPATH=examples/grpo \
		$(BIN)/python study/study.py $(ARGS)

bench: setup
	@scripts/install-packages $(BENCH_PACKAGES)
	$(BIN)/python benchmarks/bench.py $(ARGS)

bench-scale: setup
	@scripts/install-packages $(BENCH_PACKAGES)
	$(BIN)/python benchmarks/scale.py $(ARGS)

bench-streams: setup
	$(BIN)/python benchmarks/streams.py $(ARGS)

test-network: test-setup
	WEIGHTPULSE_LONG=1 $(BIN)/pytest -q -s tests/network/test_bad_link.py

test-neon: .venv/installed
	scripts/test-neon

test-simulation: test-setup
	WEIGHTPULSE_SEEDS=1-100000 build/release/tests/weightpulse_tests --gtest_filter='Simulated.*'

test-checks: test-setup
	$(BIN)/python scripts/disable_checks.py

test-dist: dist test-setup
	WEIGHTPULSE_DIST=1 $(BIN)/pytest -q tests/packaging

test-vllm: test-setup
	$(BIN)/python scripts/install_vllm.py build/vllm
	WEIGHTPULSE_VLLM_PYTHON=$(CURDIR)/build/vllm/bin/python $(BIN)/pytest -q tests/frameworks -k vllm

sanitized-%: .venv/installed
	@scripts/install-packages $(BUILD_PACKAGES) $(TEST_PACKAGES) $(CLANG_PACKAGES)
	cmake -S . -B build/$* -G Ninja -DCMAKE_CXX_COMPILER=clang++-19 -DCMAKE_BUILD_TYPE=None \
		-DWEIGHTPULSE_TESTS=ON -DWEIGHTPULSE_FUZZERS=$(if $(findstring fuzzer,$(SANITIZE_$*)),ON,OFF) \
		-DCMAKE_CXX_FLAGS="-O1 -g1 -D_GLIBCXX_ASSERTIONS -fsanitize=$(SANITIZE_$*) -fno-sanitize-recover=all"
	cmake --build build/$* -j $(JOBS) --target weightpulse_tests weightpulse_fuzz

# ThreadSanitizer's record of a 4 GiB tensor would take over 20 GiB.
test-sanitizers: sanitized-address sanitized-thread
	WEIGHTPULSE_SEEDS=1-100 build/address/tests/weightpulse_tests --gtest_brief=1
	WEIGHTPULSE_SEEDS=1-100 build/thread/tests/weightpulse_tests --gtest_brief=1 \
		--gtest_filter='-*Beyond32Bits*'

fuzz: sanitized-address
	scripts/fuzz build/address/tests/weightpulse_fuzz $(SECONDS_EACH) $(JOBS)

clean:
	rm -rf build dist .venv
