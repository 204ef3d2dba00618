.PHONY: test-judge-slow bench-gallery

test-judge-slow: configure python-deps sandbox-deps ## Test the judge's torch.compile baseline and torch binding on the CPU
	cmake --build $(BUILD) --parallel $(JOBS) --target forge_judge_test
	$(BUILD)/forge_judge_test --gtest_also_run_disabled_tests --gtest_filter='Slow.*'

bench-gallery: configure python-deps sandbox-deps ## Measure what each trick gains against the judge (needs an idle host)
	cmake --build $(BUILD) --parallel $(JOBS) --target forge_judge_test
	$(BUILD)/forge_judge_test --gtest_also_run_disabled_tests --gtest_filter='Gains.*'
