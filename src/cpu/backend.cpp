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
  void experts(const ExpertsStep& step) override {
    run_experts(step, choose_kernels(simd_, step.experts.format), threads_);
  }

 private:
  int threads_;
  bool simd_;
};

}  // namespace

void run_block(const wd_context& context, const Block& block, const Batch& batch) {
  CpuBackend backend(context);
  wd::run_block(backend, block, batch, context.workspace, context.workspace_bytes);
}

}  // namespace wd::cpu
