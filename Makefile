SHELL := bash -o pipefail
PYTHON ?= python3
JOBS ?= $(shell nproc)
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)

BUILD_PACKAGES := g++ python3-dev python3-venv libcivetweb-dev libcli11-dev libcurl4-openssl-dev \
	libhwy-dev libpugixml-dev libssl-dev libzstd-dev nlohmann-json3-dev
TEST_PACKAGES := libgmock-dev libgtest-dev iproute2 nftables openssl vde-switch \
	vde-wirefilter
BENCH_PACKAGES := time xdelta3 zstd
CXX_FILES = $(shell find include src cli python tests -name '*.cc' -o -name '*.h' -o -name '*.inc')
STUBGEN := $(BIN)/python -m nanobind.stubgen -q -m weightpulse._core -o

INSTALL := CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) $(BIN)/pip install --quiet --no-build-isolation \
	--no-deps --editable . -Cbuild-dir=build/release

.PHONY: setup demo test test-setup lint format bench bench-scale bench-streams test-network test-neon \
	test-sanitizers clean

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
	@printf '%s\n' $(filter %.cc,$(CXX_FILES)) | xargs -P $(JOBS) -n 1 \
		$(BIN)/clang-tidy --quiet -p build/release 2>&1 | sed '/warnings\? generated/d'

format:
	@$(BIN)/clang-format -i $(CXX_FILES)
	$(STUBGEN) python/weightpulse/_core.pyi
	$(BIN)/ruff format --quiet
	$(BIN)/ruff check --quiet --fix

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

test-sanitizers: test-setup
	for kind in address,undefined thread; do \
		cmake -S . -B build/$$kind -G Ninja -DWEIGHTPULSE_TESTS=ON -DCMAKE_BUILD_TYPE=None \
			-DCMAKE_CXX_FLAGS="-O1 -g1 -D_GLIBCXX_ASSERTIONS -fsanitize=$$kind -fno-sanitize-recover=all" \
		&& cmake --build build/$$kind --target weightpulse_tests -j $(JOBS) \
		&& build/$$kind/tests/weightpulse_tests --gtest_brief=1 || exit 1; \
	done

clean:
	rm -rf build .venv
