SHELL := bash -o pipefail
PYTHON ?= python3
KIT_PYTHON ?= python3.12
JOBS ?= $(shell nproc)
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)
# Only the modules that are imported get compiled, and each once.
unexport PYTHONDONTWRITEBYTECODE

BUILD_PACKAGES := g++ python3-dev python3-venv libcli11-dev libcurl4-openssl-dev libhwy-dev \
	libmicrohttpd-dev libpugixml-dev libssl-dev libzstd-dev nlohmann-json3-dev
GTEST_PACKAGES := libgmock-dev libgtest-dev
TEST_PACKAGES := iproute2 nftables openssl vde-switch vde-wirefilter chromium curl xfsprogs
BENCH_PACKAGES := time xdelta3 zstd
CXX_FILES = $(shell find include src cli python tests examples -name '*.cc' -o -name '*.cu' -o -name '*.h' -o -name '*.inc')
STUBGEN := $(BIN)/python -m nanobind.stubgen -q -m weightpulse._core -o

# `setup` and `test` share one build, so neither may change how the library is compiled.
INSTALL := CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) $(BIN)/pip install --quiet --no-build-isolation \
	--no-deps --editable . -Cbuild-dir=build/release \
	-Ccmake.define.WEIGHTPULSE_WERROR=$(if $(CI),ON,OFF)

# The tests and the wheels need NVIDIA's compiler, so it comes from PyPI if there is none.
ifeq ($(shell command -v nvcc),)
NEEDS_NVCC := .venv/has-nvcc
export PATH := $(CURDIR)/.venv/cuda/nvidia/cu13/bin:$(PATH)
endif

CLANG_PACKAGES := clang-19 libclang-rt-19-dev
SANITIZE_address := address,undefined,fuzzer-no-link
SANITIZE_thread := thread
SECONDS_EACH ?= 600
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct

# Threads that spin for each other waste the cores that the other tests need.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q -n $(JOBS) --dist worksteal
RELEASE := 5151d33

.PHONY: setup demo demo-cluster test test-setup test-build test-programs test-cpp test-suites check lint lint-idly lint-quick format \
	dist gpu-kit study bench bench-cores bench-edge bench-engines bench-fleet bench-gpu bench-modules bench-quantize bench-release bench-scale bench-streams bench-sync fuzz test-checks test-dist test-edge test-engines test-long test-neon \
	test-network test-release test-sanitizers test-simulation test-trainers clean

$(BIN)/pip:
	@scripts/install-packages $(BUILD_PACKAGES)
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --upgrade pip

# Each target installs only its own file of requirements/.
.PRECIOUS: .venv/has-%
.venv/has-%: $(wildcard requirements/*.txt) | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --requirement requirements/$*.txt
	@touch $@

.venv/has-nvcc: requirements/cuda.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --upgrade --target .venv/cuda --requirement $<
	cd .venv/cuda/nvidia/cu13 && ln -sfn lib lib64 && ln -sf libcudart.so.13 lib/libcudart.so
	@touch $@

.venv/has-verl: requirements/verl.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --no-deps --upgrade --target .venv/verl --requirement $<
	@touch $@

.venv/has-engines: scripts/install_engine.py | .venv/has-test
	$(BIN)/python scripts/install_engine.py vllm
	$(BIN)/python scripts/install_engine.py sglang
	@touch $@

.venv/has-trainers: .venv/has-engines
	for name in deepspeed megatron verl; do $(BIN)/python scripts/install_engine.py $$name || exit; done
	@touch $@

setup: .venv/has-build
	@scripts/install-packages $(BUILD_PACKAGES)
	@echo "Building weightpulse"
	@$(INSTALL)

demo: setup .venv/has-demo
	$(BIN)/python examples/grpo/train.py $(ARGS)

# The model is downloaded first, since the run has only loopback.
demo-cluster: setup .venv/has-cluster .venv/has-engines
	rm -rf build/cluster
	model=$$($(BIN)/hf download --quiet $(MODEL) --include '*.json' --include '*.txt' --include '*.safetensors') && \
		OMP_NUM_THREADS=1 PYTHONPATH=examples/grpo examples/cluster/isolated.sh $(BIN)/python examples/cluster/run.py \
		--model "$$model" --folder build/cluster --vllm examples/cluster/cpu_vllm.sh $(ARGS)

# The downloads go on while it compiles.
test-setup: .venv/has-build
	@scripts/install-packages $(BUILD_PACKAGES) $(GTEST_PACKAGES)
	@$(MAKE) --no-print-directory -j 3 test-build test-programs .venv/has-trainers .venv/has-verl

test-build: $(NEEDS_NVCC)
	@echo "Building weightpulse and its tests"
	@MAKEFLAGS= $(INSTALL) -Ccmake.define.WEIGHTPULSE_TESTS=ON \
		-Ccmake.define.CMAKE_CUDA_COMPILER=$$(command -v nvcc)

test-programs:
	@scripts/install-packages $(TEST_PACKAGES) $(BENCH_PACKAGES)
	@scripts/install-test-servers

# The linters take the time that the tests spend waiting.
test: test-setup
	@$(MAKE) --no-print-directory -j 2 test-suites lint-idly

test-suites: test-cpp
	$(PYTEST) -m 'not long and not edge and not trainers'

lint-idly:
	@nice -n 19 $(MAKE) --no-print-directory lint

test-long: test-setup
	$(PYTEST) -m long

test-cpp:
	seq 0 $$(($(JOBS) - 1)) | GTEST_TOTAL_SHARDS=$(JOBS) xargs -P $(JOBS) -I @ \
		env GTEST_SHARD_INDEX=@ build/release/tests/weightpulse_tests --gtest_brief=1

# The inner loop. It leaves out clang-tidy, mypy, and the tests that need frameworks, real models
# or gigabytes of memory.
check: test-setup
	@WEIGHTPULSE_SEEDS=1-100 GTEST_FILTER='-*Beyond32Bits*' \
		$(MAKE) --no-print-directory -j 2 test-cpp lint-quick
	$(PYTEST) -m 'not slow and not long' tests/cli tests/compatibility tests/gpu tests/python

lint-quick:
	@$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/ruff check --quiet
	$(BIN)/ruff format --quiet --check
	$(STUBGEN) build/_core.pyi && diff build/_core.pyi python/weightpulse/_core.pyi

lint: lint-quick
	$(BIN)/mypy
	@echo clang-tidy
	@$(BIN)/python $(BIN)/run-clang-tidy.py -quiet -hide-progress -j $(JOBS) -p build/release '^(?!.*(nanobind|cmake_pch))' \
		2>&1 | sed '/warnings\? generated/d;/^$$/d'
	@$(BIN)/clang-tidy --quiet examples/cpp/follow.cc -- -std=c++20 -Iinclude 2>/dev/null

format:
	@$(BIN)/clang-format -i $(CXX_FILES)
	$(STUBGEN) python/weightpulse/_core.pyi
	$(BIN)/ruff format --quiet
	$(BIN)/ruff check --quiet --fix
	$(BIN)/python scripts/api_reference.py

dist: .venv/has-build .venv/has-dist $(NEEDS_NVCC)
	@scripts/install-packages $(BUILD_PACKAGES)
	rm -rf dist build/dist
	CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) $(BIN)/python -m build --no-isolation --outdir build/dist \
		-Ccmake.define.CMAKE_CUDA_ARCHITECTURES='80-real;90-real;100'
	$(BIN)/auditwheel repair --wheel-dir dist build/dist/*.whl
	cp build/dist/*.tar.gz dist

gpu-kit: $(NEEDS_NVCC)
	@scripts/install-packages $(BUILD_PACKAGES)
	CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) scripts/gpu-kit $(KIT_PYTHON)

# Reusing freed memory spares a page fault for each page of every large tensor.
study: setup .venv/has-study
	@scripts/install-packages iproute2
	MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=8000000000 PYTHONPATH=benchmarks:examples/grpo \
		$(BIN)/python study/study.py $(ARGS)

bench: setup .venv/has-bench .venv/has-verl
	@scripts/install-packages $(BENCH_PACKAGES)
	$(BIN)/python benchmarks/bench.py $(ARGS)

bench-sync: setup .venv/has-bench .venv/has-verl
	@scripts/install-packages iproute2
	$(BIN)/python benchmarks/end_to_end.py $(ARGS)

bench-scale: setup .venv/has-bench
	@scripts/install-packages $(BENCH_PACKAGES)
	$(BIN)/python benchmarks/scale.py $(ARGS)

bench-edge: setup .venv/has-bench
	@scripts/install-packages $(BENCH_PACKAGES)
	$(BIN)/python benchmarks/edge.py $(ARGS)

bench-engines: test-setup
	PYTHONPATH=tests $(BIN)/python benchmarks/serving.py $(ARGS)

bench-cores: setup .venv/has-bench
	$(BIN)/python benchmarks/cores.py $(ARGS)

bench-gpu: setup .venv/has-bench
	$(BIN)/python benchmarks/gpu.py $(ARGS)

bench-modules: setup .venv/has-bench
	$(BIN)/python benchmarks/modules.py

bench-quantize: setup .venv/has-bench
	@scripts/install-packages $(BENCH_PACKAGES)
	$(BIN)/python benchmarks/quantize.py $(ARGS)

bench-streams: test-setup .venv/has-bench
	$(BIN)/python benchmarks/streams.py
	PYTHONPATH=tests $(BIN)/python benchmarks/history.py

bench-fleet: setup .venv/has-bench
	$(BIN)/python benchmarks/fleet.py

test-network: test-setup
	WEIGHTPULSE_LONG=1 $(BIN)/pytest -q -s tests/network/test_bad_link.py

test-edge: test-setup
	scripts/install-test-servers llama.cpp
	$(BIN)/pytest -q -m edge tests/network

test-trainers: test-setup
	$(BIN)/pytest -q -s -m trainers tests/trainers

test-neon: .venv/has-build
	scripts/test-neon

test-simulation: test-setup
	seq 0 5000 95000 | xargs -P $(JOBS) -I @ bash -c 'WEIGHTPULSE_SEEDS=$$((@ + 1))-$$((@ + 5000)) \
		build/release/tests/weightpulse_tests --gtest_brief=1 --gtest_filter="Simulated.*"'

build/$(RELEASE)/bin/weightpulse: | .venv/has-build
	@scripts/install-packages $(BUILD_PACKAGES) libcivetweb-dev
	CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) scripts/install-release $(RELEASE) build/$(RELEASE)

test-release: test-setup build/$(RELEASE)/bin/weightpulse
	WEIGHTPULSE_RELEASE=$(CURDIR)/build/$(RELEASE) $(BIN)/pytest -q tests/compatibility/old_readers.py

bench-release: setup .venv/has-bench build/$(RELEASE)/bin/weightpulse
	$(BIN)/python benchmarks/bench.py --kernels --beside build/$(RELEASE)/bin/python $(ARGS)

test-checks: test-setup
	$(BIN)/python scripts/disable_checks.py

test-dist: dist test-setup
	WEIGHTPULSE_DIST=1 $(BIN)/pytest -q tests/packaging

test-engines: test-setup
	WEIGHTPULSE_LONG=1 $(PYTEST) tests/engines

sanitized-%: .venv/has-build $(NEEDS_NVCC)
	@scripts/install-packages $(BUILD_PACKAGES) $(GTEST_PACKAGES) $(CLANG_PACKAGES)
	cmake -S . -B build/$* -G Ninja -DCMAKE_CXX_COMPILER=clang++-19 -DCMAKE_BUILD_TYPE=None \
		-DWEIGHTPULSE_CUDA=OFF -DWEIGHTPULSE_TESTS=ON -DWEIGHTPULSE_FUZZERS=$(if $(findstring fuzzer,$(SANITIZE_$*)),ON,OFF) \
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
