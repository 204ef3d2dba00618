PYTEST = WD_BUILD_DIR=$(abspath $(BUILD)) $(1) -m pytest --quiet $(PYTEST_ARGS)
HEAVY := tests/python/heavy
VLLM_PYTHON := $(DEPS)/vllm/bin/python
CHECK_WHEEL := $(BUILD)/wheel-without-cuda

.PHONY: python-library python-forge test-python test-trained test-transformers-newest wheel wheel-without-cuda test-wheel \
	test-forge-model vllm-deps vllm-with-cuda test-vllm test-vllm-gpu bench-end-to-end bench-serving

test: test-python

python-library: configure python-deps
	cmake --build $(BUILD) --parallel $(JOBS) --target libwarpdecode.so

python-forge: python-library
	cmake --build $(BUILD) --parallel $(JOBS) --target warpforge

test-python: python-forge ## Run the Python tests
	$(call PYTEST,$(PYTHON))

test-trained: python-library ## Compare greedy text and whole steps on trained weights, which it downloads
	$(call PYTEST,$(PYTHON)) --capture=no $(HEAVY)/test_trained.py $(HEAVY)/test_trained_steps.py

# In front of the pinned environment, whose torch it shares.
test-transformers-newest: python-forge ## Run the Python tests on the newest transformers
	rm -rf $(DEPS)/transformers-newest
	$(PYTHON) -m pip install --quiet --target $(DEPS)/transformers-newest transformers
	PYTHONPATH=$(DEPS)/transformers-newest $(call PYTEST,$(PYTHON))

wheel: python-deps ## Build the Python wheel into dist/
	$(PYTHON) -m pip wheel --no-deps --wheel-dir dist .

wheel-without-cuda: python-deps
	rm -f $(CHECK_WHEEL)/*.whl
	$(PYTHON) -m pip wheel --quiet --no-deps --wheel-dir $(CHECK_WHEEL) . \
	  -C cmake.define.WD_CUDA=OFF -C build-dir=$(CHECK_WHEEL)/cmake

test-wheel: wheel-without-cuda ## Install from a wheel and from a git URL, and use each outside the checkout
	WD_WHEEL_DIR=$(abspath $(CHECK_WHEEL)) $(call PYTEST,$(PYTHON)) $(HEAVY)/test_install.py

test-forge-model: wheel-without-cuda ## Take SmolLM2-135M, which it downloads, through warpforge from a wheel
	WD_WHEEL_DIR=$(abspath $(CHECK_WHEEL)) $(call PYTEST,$(PYTHON)) --capture=no $(HEAVY)/test_forge_wheel.py

vllm-deps:
	@scripts/make-environment.sh vllm
	$(VLLM_PYTHON) -m pip install --quiet $(if $(VLLM),vllm==$(VLLM),--requirement scripts/requirements/vllm.txt)

# The wheel is installed, so that vLLM finds the plugin through its entry point.
test-vllm: wheel-without-cuda vllm-deps ## Test the plugin in the real vLLM (a download of several gigabytes); VLLM=its release
	$(VLLM_PYTHON) -m pip install --quiet --no-deps --force-reinstall $(CHECK_WHEEL)/*.whl
	CUDA_VISIBLE_DEVICES= TRITON_INTERPRET=1 $(VLLM_PYTHON) -m pytest --quiet $(PYTEST_ARGS) \
	  -o "pythonpath=tests/python bench" $(HEAVY)/vllm_plugin

vllm-with-cuda: vllm-deps
	$(VLLM_PYTHON) -m pip install --quiet --no-deps --force-reinstall .

test-vllm-gpu: vllm-with-cuda ## Compare the plugin's answers with stock vLLM's and transformers', on a GPU
	$(VLLM_PYTHON) -m pytest --quiet $(PYTEST_ARGS) -o pythonpath=tests/python $(HEAVY)/vllm_plugin

bench-serving: vllm-with-cuda ## Time vllm serve with and without the plugin, on an 80 GB GPU
	$(VLLM_PYTHON) bench/serving.py $(ARGS)

bench-end-to-end: python-library ## Time generate() on Qwen3-30B-A3B, on an 80 GB GPU
	WD_BUILD_DIR=$(abspath $(BUILD)) PYTHONPATH=python $(PYTHON) bench/end_to_end.py $(ARGS)
