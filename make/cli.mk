PACKERS := $(DEPS)/packers
CLI_TESTS = WD_BUILD_DIR=$(BUILD) WD_PACKERS=$(PACKERS) $(PYTHON) -m pytest -q tests/cli
FUZZ_SECONDS ?= 60

.PHONY: test-cli test-granite packer-deps fuzz

test: test-cli

test-cli: all python-deps packer-deps ## Compare the command with transformers and with each format's own library
	$(CLI_TESTS) $(PYTEST_ARGS)

test-granite: all python-deps ## The same on a trained Granite MoE, a 2.7 GB download
	WD_TEST_GRANITE=1 $(CLI_TESTS) -k granite-trained $(PYTEST_ARGS)

# AutoGPTQ's last wheel names this Python and platform. Its compiled parts are never loaded.
packer-deps: python-deps
	@cmp -s scripts/requirements/packers.txt $(PACKERS)/requirements.txt || { rm -rf $(PACKERS) && \
	  PIP_ROOT_USER_ACTION=ignore $(PYTHON) -m pip install --quiet --disable-pip-version-check --no-deps --no-compile \
	    --only-binary :all: --python-version 3.11 --platform manylinux2014_x86_64 --target $(PACKERS) \
	    -r scripts/requirements/packers.txt && cp scripts/requirements/packers.txt $(PACKERS)/requirements.txt; }

fuzz: ## Fuzz the checkpoint readers with libFuzzer for FUZZ_SECONDS (needs clang++)
	$(MAKE) configure BUILD=$(BUILD)/fuzz CMAKE_ARGS="-DCMAKE_BUILD_TYPE=Sanitize -DCMAKE_CXX_COMPILER=clang++ \
	  -DCMAKE_CXX_FLAGS=-fsanitize=fuzzer-no-link -DWD_FUZZ=ON -DWD_CUDA=OFF -DWD_FORGE=OFF -DWD_TESTS=OFF"
	cmake --build $(BUILD)/fuzz --parallel $(JOBS) --target checkpoint_fuzzer
	mkdir -p $(BUILD)/fuzz/corpus
	$(BUILD)/fuzz/checkpoint_fuzzer -max_total_time=$(FUZZ_SECONDS) -timeout=10 -artifact_prefix=$(BUILD)/fuzz/ \
	  $(BUILD)/fuzz/corpus tests/checkpoint/fuzz/seeds
