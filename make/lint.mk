LINT := $(DEPS)/lint/bin
OLDEST_CUDA := $(DEPS)/cuda-12.0
CPP_SOURCES = $(shell find forge include problems src tests tools -type f -regextype egrep -regex '.*\.(c|cpp|h|hpp|cu|cuh)')

.PHONY: lint lint-deps lint-format lint-python lint-tidy format check-blackwell check-oldest-cuda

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

# The toolkit comes with a g++ of its own, since nvcc 12.0 refuses any after 12.
$(OLDEST_CUDA)/bin/nvcc:
	bash -c 'source scripts/common.sh; conda_install $(OLDEST_CUDA) cuda-version=12.0 cuda-nvcc cuda-cudart-static \
	  gxx_linux-64=12 || die "CUDA 12.0 was not installed; this needs micromamba, mamba or conda"'

# The system's C library goes first, since CMake links with the folders of that g++ too.
check-oldest-cuda: $(OLDEST_CUDA)/bin/nvcc ## Compile the library with CUDA 12.0, from conda-forge
	$(MAKE) configure BUILD=$(BUILD)/oldest-cuda CMAKE_ARGS="-DWD_FORGE=OFF -DWD_TESTS=OFF \
	  -DCMAKE_CUDA_COMPILER=$(OLDEST_CUDA)/bin/nvcc -DCUDAToolkit_ROOT=$(OLDEST_CUDA)/targets/x86_64-linux \
	  -DCMAKE_CUDA_HOST_COMPILER=$(OLDEST_CUDA)/bin/x86_64-conda-linux-gnu-g++ \
	  -DCMAKE_SHARED_LINKER_FLAGS=-L$(dir $(shell $(CXX) -print-file-name=libm.so))"
	cmake --build $(BUILD)/oldest-cuda --parallel $(JOBS) --target libwarpdecode.so wd_measure -- -k 0
