LINT := $(DEPS)/lint/bin
CPP_SOURCES = $(shell find forge include problems src tests tools -type f -regextype egrep -regex '.*\.(c|cpp|h|hpp|cu|cuh)')

.PHONY: lint lint-deps lint-format lint-python lint-tidy format check-blackwell

lint: lint-format lint-python lint-tidy ## Run clang-format, ruff, mypy and clang-tidy

lint-deps:
	@scripts/make-environment.sh lint

format: lint-deps ## Format all C++ and Python
	@$(LINT)/clang-format -i $(CPP_SOURCES)
	$(LINT)/ruff format

lint-format: lint-deps
	@$(LINT)/clang-format --dry-run --Werror $(CPP_SOURCES)
	$(LINT)/ruff format --check

lint-python: lint-deps python-deps
	$(LINT)/ruff check
	$(LINT)/mypy --python-executable $(PYTHON)

# clang-tidy cannot read g++'s precompiled headers, so it gets compile commands of its own. Nothing is built there.
lint-tidy: lint-deps
	$(MAKE) configure BUILD=$(BUILD)/tidy CMAKE_ARGS="$(CMAKE_ARGS) -DWD_PRECOMPILE=OFF"
	$(LINT)/python $(LINT)/run-clang-tidy.py -clang-tidy-binary $(LINT)/clang-tidy -p $(BUILD)/tidy -j $(JOBS) \
	  -quiet -hide-progress '^$(CURDIR)/(src|tools|forge|tests|bench)/.*\.cpp$$'

check-blackwell: configure ## Compile the kernels for Blackwell
	cmake --build $(BUILD) --parallel $(JOBS) --target wd_blackwell
