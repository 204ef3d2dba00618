#include "cpu/backend.h"

#include "base/cores.h"
#include "cpu/pool.h"
#include "cpu/steps.h"

namespace wd::cpu {
namespace {

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(const wd_context& context)
      : threads_(context.threads == 0 ? usable_cores() : context.threads), simd_(uses_simd(context)) {}

  void convert(const ConvertStep& step) override {
    parallel_for(threads_, step.tokens, [&](int64_t token) {
      for (int column = 0; column < step.columns; ++column) step.to.store(token, column, step.from.load(token, column));
    });
  }
  void linear(const LinearStep& step) override { run_linear(step, threads_); }
  void select(const SelectStep& step) override { run_select(step, threads_); }
  void experts(const ExpertsStep& routed, const std::optional<ExpertsStep>& shared, Workspace& workspace) override {
    if (shared) run(*shared, workspace);
    run(routed, workspace);
  }

 private:
  void run(ExpertsStep step, Workspace& workspace) const {
    step.neurons = take_neurons(step, workspace);
    run_experts(step, choose_kernels(simd_, step.experts.format), threads_);
  }

  int threads_;
  bool simd_;
};

int chunk_of(int64_t tokens, int top_k) {
  return static_cast<int>(std::min<int64_t>(tokens, decode_chunk_tokens(top_k)));
}

}  // namespace

PlanSummary plan_block(const wd_context& context, const Block& block, int64_t tokens, int top_k) {
  const int chunk = chunk_of(tokens, top_k);
  Workspace workspace;
  BlockScratch::of(block, chunk, top_k, workspace);
  if (block.shared) take_neurons(step_of(*block.shared, chunk, 1), workspace);
  if (block.experts) take_neurons(step_of(*block.experts, chunk, top_k), workspace);
  const char* name = uses_simd(context) ? "cpu/simd" : "cpu/plain";
  return {block.experts ? name : nullptr, block.shared ? name : nullptr, nullptr, chunk, workspace.bytes()};
}

void run_block(const wd_context& context, const Block& block, const Batch& batch) {
  CpuBackend backend(context);
  wd::run_block(backend, block, batch, chunk_of(batch.tokens, batch.top_k), context.workspace);
}

}  // namespace wd::cpu
