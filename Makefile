# Short commands over CMake. `make help` lists them, and docs/building.md explains them.
BUILD ?= build
JOBS ?= $(shell nproc)
CMAKE_ARGS ?=
DEPS := $(CURDIR)/.deps
PYTHON ?= $(DEPS)/python/bin/python
SANITIZED = BUILD=$(BUILD)/sanitize CMAKE_ARGS="$(CMAKE_ARGS) -DCMAKE_BUILD_TYPE=Sanitize -DWD_CUDA=OFF"
export PATH := $(DEPS)/bin:$(PATH):$(DEPS)/apt/usr/bin:$(DEPS)/conda/bin

.DEFAULT_GOAL := all
# Ninja and CTest use every core themselves, and two Ninjas must not share a folder.
.NOTPARALLEL:
.PHONY: all run test test-cpp test-sanitize build-sanitize configure deps python-deps sandbox-deps install clean help

all: configure ## Build the library, both programs and the tests
	cmake --build $(BUILD) --parallel $(JOBS)

run: configure ## Run, check and time a Qwen3-30B-A3B layer and a whole step, on the GPU if there is one
	cmake --build $(BUILD) --parallel $(JOBS) --target warpdecode_cli
	$(BUILD)/warpdecode bench qwen3-30b --format mxfp8
	$(BUILD)/warpdecode bench --step qwen3-30b --tokens 1

test: test-cpp ## Run the tests, the GPU ones too where there is a GPU

test-cpp: all python-deps sandbox-deps ## Run only the C and C++ tests
	ctest --test-dir $(BUILD) --parallel $(JOBS) --output-on-failure --no-tests=error $(CTEST_ARGS)

test-sanitize: ## Run the C++ tests under ASan and UBSan, without CUDA
	$(MAKE) test-cpp $(SANITIZED)

build-sanitize:
	$(MAKE) all $(SANITIZED)

install: all ## Install under PREFIX (default /usr/local)
	cmake --install $(BUILD) $(if $(PREFIX),--prefix $(PREFIX))

deps: configure python-deps sandbox-deps lint-deps packer-deps ## Fetch everything that the targets here need, to work offline later

configure:
	@scripts/ensure-tools.sh
	@$(if $(CMAKE_ARGS),,test -f $(BUILD)/build.ninja ||) cmake -S . -B $(BUILD) -G Ninja $(CMAKE_ARGS)

# A PYTHON of the caller's own is used as it is.
python-deps:
	@$(if $(filter $(DEPS)/%,$(PYTHON)),scripts/make-environment.sh python)

# Without bubblewrap, warpforge uses Landlock.
sandbox-deps:
	@command -v bwrap >/dev/null || scripts/fetch-package.sh bubblewrap || true

clean: ## Remove build/, and keep .deps/
	rm -rf build

help: ## List the targets
	@sed -n 's/^\([a-z-]*\):.* ## /\1|/p' $(MAKEFILE_LIST) | awk -F'|' '{ printf "  %-26s %s\n", $$1, $$2 }'

include $(sort $(wildcard make/*.mk))
