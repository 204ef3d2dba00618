# The conformance suite's other runs. All but check-sass need a GPU; docs/testing.md describes them.
.PHONY: test-large test-portable sanitize-gpu check-sass

test-large: configure ## Run the multi-gigabyte GPU tests
	cmake --build $(BUILD) --parallel $(JOBS) --target large_test
	$(BUILD)/large_test --gtest_brief=1

test-portable: configure ## Run the GPU conformance tests on the compute_80 PTX, compiled by the driver
	cmake --build $(BUILD) --parallel $(JOBS) --target conformance_test step_test
	CUDA_FORCE_PTX_JIT=1 $(BUILD)/conformance_test --gtest_brief=1 --gtest_filter='*gpu_scalar:*gpu_overlap:*gpu_grouped:Suite.Gpu*'
	CUDA_FORCE_PTX_JIT=1 $(BUILD)/step_test --gtest_brief=1 --gtest_filter='*gpu_early'

sanitize-gpu: configure ## Run compute-sanitizer's four tools on every kernel and format
	cmake --build $(BUILD) --parallel $(JOBS) --target conformance_test step_test
	tests/conformance/sanitize.sh $(BUILD)/conformance_test
	tests/conformance/sanitize.sh $(BUILD)/step_test '*gpu_early'

# Some toolkits come without cuobjdump, so the linters' environment has one.
check-sass: configure lint-deps ## Check the compiled kernels for PTX, illegal copies, and accesses before their wait
	cmake --build $(BUILD) --parallel $(JOBS) --target wd_cuda
	PATH="$$PATH:$$(echo $(DEPS)/lint/lib/python3.*/site-packages/nvidia/cu13/bin | cut -d" " -f1)" \
	  tests/conformance/check_sass.sh $(BUILD)/src/cuda/libwd_cuda.a
