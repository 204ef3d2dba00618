LLAMA := $(DEPS)/llama
SUITE_PYTHON ?= $(DEPS)/suite/bin/python
LIVE_TEST = env WARPFORGE_LOAD=ignore WARPFORGE=$(BUILD)/warpforge $(PYTHON) -m pytest -p no:cacheprovider $(PYTEST_ARGS)

.PHONY: warpforge forge-example suite-deps forge-suite bench-planner test-slurm test-llama

warpforge: configure python-deps sandbox-deps
	cmake --build $(BUILD) --parallel $(JOBS) --target warpforge

forge-example: warpforge ## Optimise the CPU example problems, in about a minute
	$(BUILD)/warpforge run problems/cpu --out $(BUILD)/example --attempts 24

suite-deps:
	@scripts/make-environment.sh suite
	@$(DEPS)/suite/bin/python -m pip install --quiet --disable-pip-version-check --no-deps flashinfer-python==0.7.8 vllm==0.35.0

forge-suite: warpforge $(if $(filter $(DEPS)/%,$(SUITE_PYTHON)),suite-deps) ## Judge the shipped GPU kernels again, and rebuild docs/forge-suite/ (needs an H100)
	cmake --build $(BUILD) --parallel $(JOBS) --target libwarpdecode.so
	PATH=$(dir $(SUITE_PYTHON)):$$PATH $(SUITE_PYTHON) problems/gpu/build_flashinfer.py
	rm -rf $(BUILD)/suite
	mkdir -p docs/forge-suite
	WARPFORGE_PYTHON=$(SUITE_PYTHON) LD_LIBRARY_PATH=$(abspath $(BUILD))$${LD_LIBRARY_PATH:+:$$LD_LIBRARY_PATH} \
	  $(BUILD)/warpforge verify problems/gpu --out $(BUILD)/suite --lanes 6 --calls 10; \
	  status=$$?; cp $(BUILD)/suite/*.csv docs/forge-suite/ && exit $$status

bench-planner: configure ## Time the planner with a simulated judge, and compare it with round-robin
	cmake --build $(BUILD) --parallel $(JOBS) --target forge_planner_bench
	$(BUILD)/forge_planner_bench

test-slurm: warpforge ## Run warpforge through a real one-node Slurm (needs root and Debian's Slurm)
	@command -v slurmctld slurmd >/dev/null || { echo "apt-get install slurmctld slurmd slurm-client iproute2"; exit 1; }
	unshare --net $(LIVE_TEST) tests/forge/live/slurm.py

test-llama: warpforge $(LLAMA)/model.gguf ## Run the model worker against llama.cpp's server (needs micromamba or conda)
	LLAMA_SERVER=$(LLAMA)/bin/llama-server LLAMA_MODEL=$(LLAMA)/model.gguf $(LIVE_TEST) tests/forge/live/llama.py

$(LLAMA)/bin/llama-server:
	bash -c 'source scripts/common.sh; conda_install $(LLAMA) "llama.cpp=*=cpu*" || die "llama.cpp was not installed"'

$(LLAMA)/model.gguf: | $(LLAMA)/bin/llama-server python-deps
	$(PYTHON) -m pip install --quiet --no-deps --upgrade --target $(LLAMA)/python gguf==0.19.0
	PYTHONPATH=$(LLAMA)/python $(PYTHON) tests/forge/live/to_gguf.py $@.partial
	mv $@.partial $@
