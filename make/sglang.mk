SGLANG_PYTHON := $(DEPS)/sglang/bin/python

.PHONY: sglang-deps test-sglang bench-sglang bench-sglang-prefill

# The package is installed, so that SGLang finds the plugin through its entry point.
sglang-deps:
	@scripts/make-environment.sh sglang
	$(SGLANG_PYTHON) -m pip install --quiet --no-deps --force-reinstall .

test-sglang: sglang-deps ## Test the plugin in the real SGLang, on a GPU (a download of several gigabytes)
	$(SGLANG_PYTHON) -m pytest --quiet $(PYTEST_ARGS) -o pythonpath=tests/python $(HEAVY)/sglang_plugin

bench-sglang: sglang-deps ## Time SGLang's server with and without the plugin, on an 80 GB GPU
	$(SGLANG_PYTHON) bench/sglang_serving.py $(ARGS)

bench-sglang-prefill: sglang-deps ## Serve the suite's paged prefill kernel in SGLang, on an H100
	$(SGLANG_PYTHON) bench/sglang_prefill.py $(ARGS)
