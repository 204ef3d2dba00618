#include "cpu/backend.h"

#include <array>

#include "base/cores.h"
#include "cpu/elementwise.h"
#include "cpu/pool.h"
#include "cpu/portable.h"
#include "cpu/steps.h"

namespace wd::cpu {
namespace {

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(const wd_context& context)
      : threads_(context.threads == 0 ? usable_cores() : context.threads), set_(instruction_set(context)) {}

  void convert(const ConvertStep& step) override {
    parallel_for(threads_, step.tokens, [&](int64_t token) {
      Slice slice;
      for (int column = 0; column < step.columns; column += kSliceColumns) {
        const Floats values(slice.data(), std::min(kSliceColumns, step.columns - column));
        load(step.from, token, column, values);
        store(step.to, token, column, values);
      }
    });
  }
  void linear(const LinearStep& step) override { run_linear(step, choose_kernels(set_, WD_FORMAT_BF16), threads_); }
  void select(const SelectStep& step) override { run_select(step, threads_); }
  void experts(const ExpertsStep& routed, const std::optional<ExpertsStep>& shared, Workspace& workspace) override {
    if (shared) run(*shared, workspace);
    run(routed, workspace);
  }

 private:
  void run(const ExpertsStep& step, Workspace& workspace) const {
    run_experts(step, ExpertsScratch::of(step, workspace), choose_kernels(set_, step.experts.format), threads_);
  }

  int threads_;
  InstructionSet set_;
};

size_t chunk_bytes(const Block& block, int tokens, int top_k) {
  Workspace workspace;
  BlockScratch::of(block, tokens, top_k, workspace);
  if (block.shared) ExpertsScratch::of(step_of(*block.shared, tokens, 1), workspace);
  if (block.experts) ExpertsScratch::of(step_of(*block.experts, tokens, top_k), workspace);
  return workspace.bytes();
}

// Every chunk reads and widens its experts again, so there are few, and none is left tiny. A decode chunk always fits.
int chunk_of(const wd_context& context, const Block& block, int64_t tokens, int top_k) {
  int most = kMostChunkTokens;
  const auto chunk = [&] { return static_cast<int>(ceil_div(tokens, ceil_div<int64_t>(tokens, most))); };
  while (most > 1 && chunk_bytes(block, chunk(), top_k) > context.workspace_bytes) most /= 2;
  return chunk();
}

}  // namespace

PlanSummary plan_block(const wd_context& context, const Block& block, int64_t tokens, int top_k) {
  const int chunk = chunk_of(context, block, tokens, top_k);
  constexpr std::array kNames{"cpu/plain", "cpu/simd", "cpu/simd512"};
  const char* name = kNames[static_cast<size_t>(instruction_set(context))];
  return {block.experts ? name : nullptr, block.shared ? name : nullptr, nullptr, chunk,
          chunk_bytes(block, chunk, top_k)};
}

void run_block(const wd_context& context, const Block& block, const Batch& batch) {
  CpuBackend backend(context);
  wd::run_block(backend, block, batch, chunk_of(context, block, batch.tokens, batch.top_k), context.workspace);
}

}  // namespace wd::cpu
