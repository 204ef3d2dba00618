RESULTS ?= docs/results
INTERPRETER := $(DEPS)/triton-interpreter
BENCH := $(BUILD)/warpdecode bench
COMMA := ,
MODELS := qwen3-next dsv3-tp8 mixtral
OTHER_MODELS := gpt-oss-20b kimi-k2.5-tp8
INVARIANCE := --format bf16,bf16-packed,fp8,mxfp4 --tokens 1,8,64,512 --batch-invariant both
BENCH_PYTHON = WD_BUILD_DIR=$(abspath $(BUILD)) PYTHONPATH=python:bench$(1) $(PYTHON)

# $(call save_bench,NAME,ARGUMENTS). A run that fails leaves the earlier results in place.
save_bench = $(BENCH) $(2) --device cuda --json > $(BUILD)/$(1).json && mv $(BUILD)/$(1).json $(RESULTS)/

.PHONY: bench-report bench-measure bench-peers bench-render peer-deps test-bench test-peers

bench-report: bench-measure bench-peers bench-render ## Measure on the GPU, and write the docs' JSON and plot

bench-measure: all
	mkdir -p $(RESULTS)
	$(call save_bench,formats,qwen3-30b --format all --routing both)
	$(call save_bench,models,$(MODELS) --format bf16$(COMMA)fp8$(COMMA)mxfp4 --routing both)
	$(call save_bench,other-models,$(OTHER_MODELS) --routing both)
	$(call save_bench,whole-blocks,qwen3-30b $(MODELS) gpt-oss-20b --block)
	$(call save_bench,routers,qwen3-30b $(MODELS) gpt-oss-20b --route)
	$(call save_bench,invariance,qwen3-30b $(INVARIANCE))
	$(call save_bench,kernels,qwen3-30b --format mxfp8 --kernel auto$(COMMA)scalar)

bench-peers: all peer-deps ## Time the library against other projects' kernels
	mkdir -p $(RESULTS)
	$(BENCH_PYTHON) -m peers --published decode $(PEERS_ARGS) --json $(BUILD)/peers.json
	mv $(BUILD)/peers.json $(RESULTS)/
	$(BENCH_PYTHON) -m peers --published batches --quick --finalists $(RESULTS)/peers.json --json $(BUILD)/batches.json
	mv $(BUILD)/batches.json $(RESULTS)/

bench-render: python-deps ## Redraw the plot and table of time against tokens from the saved JSON
	PYTHONPATH=bench $(PYTHON) -m report $(RESULTS)/batches.json docs/performance.md

peer-deps: python-deps
	$(BENCH_PYTHON) -m peers.fetch

test: test-bench

test-bench: all python-deps
	$(BENCH_PYTHON) -m pytest -q tests/bench

# Triton 3.6's interpreter does not run on numpy 2.4.
$(INTERPRETER):
	$(PYTHON) -m pip install --quiet --no-deps --upgrade --target $@.partial triton==3.6.0 'numpy<2.4'
	mv $@.partial $@

test-peers: all peer-deps $(INTERPRETER) ## Check the peer benchmark's launches without a GPU
	TRITON_INTERPRET=1 $(call BENCH_PYTHON,:$(INTERPRETER)) -m pytest -q tests/bench
	$(call BENCH_PYTHON,:$(INTERPRETER)) -m peers --compile-only --arch 90 --format bf16,fp8,mxfp4 --tokens 1
	$(call BENCH_PYTHON,:$(INTERPRETER)) -m peers --compile-only --arch 90 --format fp8 --from-logits
