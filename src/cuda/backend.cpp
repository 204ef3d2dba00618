#include "ops/moe/backend.h"

#include <utility>

#include "cuda/experts/launch.h"
#include "cuda/experts/tuning_table.h"
#include "cuda/plan.h"
#include "cuda/router/launch.h"
#include "cuda/router/split.h"
#include "cuda/runtime/check.h"
#include "cuda/runtime/device.h"
#include "cuda/runtime/graph_place.h"

namespace wd::cuda {
namespace {

CallPlan plan_on(const Launcher& launcher, const wd_context& context, const Block& block, int64_t tokens, int top_k) {
  GpuFacts gpu = launcher.gpu();
  gpu.code_version = code_version(launcher);
  gpu.cooperative = launcher.may_cooperate();
  const bool tabled = context.tuning == nullptr || *context.tuning == '\0';
  const Wishes given{static_cast<wd_kernel>(context.kernel), context.batch_invariant != 0,
                     parse_tuning(context.tuning)};
  const auto wishes_for = [&given, tabled](const ExpertsStep& step) {
    return tabled ? Wishes{given.kernel, given.batch_invariant, tabled_tuning(step, current_card)} : given;
  };
  return plan_call({block, tokens, top_k, context.workspace_bytes, wishes_for}, gpu);
}

// Launches what the plan says.
class CudaBackend final : public Backend {
 public:
  CudaBackend(Launcher& launcher, const CallPlan& plan, const wd_context& context, bool may_branch)
      : launcher_(launcher), plan_(plan), context_(context) {
    if (may_branch) start_ = GraphPlace::of(context.stream);
  }

  void convert(const ConvertStep& step) override {
    launch_convert(launcher_, step);
    start_.reset();
  }
  void linear(const LinearStep& step) override { launch_linear(launcher_, step); }
  void select(const SelectStep& step) override { launch_select(launcher_, step); }

  void route(const RouteStep& step, Workspace& workspace) override {
    if (step.logits.x.dtype != WD_BF16 || step.logits.weights.dtype != WD_BF16) {
      Backend::route(step, workspace);
      return;
    }
    RouteStep in_bf16 = step;
    if (step.gate && step.gate->weights.dtype != WD_BF16) in_bf16.gate.reset();
    const Rows partial_sums = RouterSplit::take_partial_sums(step.logits.tokens, step.logits.outputs, workspace);
    launch_router_matmul(launcher_, in_bf16, partial_sums);
    launch_select(launcher_, in_bf16, partial_sums);
    if (step.gate && !in_bf16.gate) linear(*step.gate);
  }

  void experts(const ExpertsStep& routed, const std::optional<ExpertsStep>& shared, Workspace& workspace) override {
    const auto* routed_groups = plan_of<GroupedPlan>(routed, ExpertSet::kRouted);
    const auto* shared_groups = shared ? plan_of<GroupedPlan>(*shared, ExpertSet::kShared) : nullptr;
    if (routed_groups != nullptr && shared_groups != nullptr)
      return launch_side_by_side(launcher_, routed, *routed_groups, *shared, *shared_groups, workspace);
    const std::optional<GraphPlace> start = std::exchange(start_, std::nullopt);
    // With its weight on the input, a gated shared expert would need the router from its first kernel on.
    if (start && shared && !shared->experts.weight_on_input) {
      if (const auto* tiles = plan_of<TilePlan>(*shared, ExpertSet::kShared))
        return run_on_two_branches(*start, routed, *shared, *tiles, workspace);
    }
    if (shared) run(*shared, ExpertSet::kShared, workspace);
    run(routed, ExpertSet::kRouted, workspace);
  }

 private:
  // In a graph the shared expert need not wait for the router, and only the routed experts' last kernel waits for it.
  void run_on_two_branches(const GraphPlace& start, const ExpertsStep& routed, const ExpertsStep& shared,
                           const TilePlan& shared_tiles, Workspace& workspace) {
    const GraphPlace routing = start.latest();
    const ExpertsStep shared_step = with_neurons(shared, workspace);
    start.go_back();
    Launcher beside(context_);
    launch_gate_up(beside, shared_step, shared_tiles);
    if (shared.routing_weights.data != nullptr) {
      // Down reads the gate before it waits, so it must not start early.
      routing.join();
      beside.wait_in_full();
    }
    launch_down(beside, shared_step, shared_tiles);
    const GraphPlace addend = start.latest();

    routing.go_back();
    const auto* routed_tiles = plan_of<TilePlan>(routed, ExpertSet::kRouted);
    if (routed_tiles == nullptr) {
      addend.join();
      return run(routed, ExpertSet::kRouted, workspace);
    }
    const ExpertsStep routed_step = with_neurons(routed, workspace);
    launch_gate_up(launcher_, routed_step, *routed_tiles);
    addend.join();
    launch_down(launcher_, routed_step, *routed_tiles);
  }

  template <class Plan>
  [[nodiscard]] const Plan* plan_of(const ExpertsStep& step, ExpertSet set) const {
    return std::get_if<Plan>(&plan_.for_tokens(step.tokens).of(set).kernels);
  }

  void run(const ExpertsStep& step, ExpertSet set, Workspace& workspace) {
    std::visit([&](const auto& plan) { launch(launcher_, step, plan, workspace); },
               plan_.for_tokens(step.tokens).of(set).kernels);
  }

  Launcher& launcher_;
  const CallPlan& plan_;
  const wd_context& context_;
  std::optional<GraphPlace> start_;  // of the call, while the shared expert could start there
};

void check_pointers(const Experts& experts, const ExpertsNames& names) {
  require_on_device(experts.gate, names.gate);
  require_on_device(experts.up, names.up);
  require_on_device(experts.down, names.down);
  require_on_device(experts.expert_map, names.self, "expert_map");
}

void check_pointers(const wd_context& context, const Block& block, const Batch& batch) {
  require_on_device(context.workspace, "context", "workspace");
  require_on_device(batch.x.data, "batch", "x");
  require_on_device(batch.logits.data, "batch", "logits");
  require_on_device(batch.ids.data, "batch", "ids");
  require_on_device(batch.routing_weights.data, "batch", "routing_weights");
  require_on_device(batch.y.data, "batch", "y");
  require_on_device(block.shared_gate.data, "block", "shared_gate");
  if (block.experts) check_pointers(*block.experts, kRoutedNames);
  if (block.shared) check_pointers(*block.shared, kSharedNames);
  if (!block.router) return;
  require_on_device(block.router->weights.data, "router", "weights");
  require_on_device(block.router->logit_bias, "router", "logit_bias");
  require_on_device(block.router->selection_bias, "router", "selection_bias");
}

}  // namespace

PlanSummary plan_block(const wd_context& context, const Block& block, int64_t tokens, int top_k) {
  const CallPlan plan = plan_on(Launcher(context), context, block, tokens, top_k);
  const auto& [chunk_tokens, routed, shared] = plan.chunk;
  return {.name = routed ? routed->name() : nullptr,
          .shared_name = shared ? shared->name() : nullptr,
          .unmet = routed ? routed->unmet : nullptr,
          .chunk_tokens = chunk_tokens,
          .workspace_bytes = plan.workspace_bytes};
}

void run_block(const wd_context& context, const Block& block, const Batch& batch) {
  Launcher launcher(context);
  const CallPlan plan = plan_on(launcher, context, block, batch.tokens, batch.top_k);
  const bool captured = capturing(context);
  if (!captured) check_pointers(context, block, batch);
  CudaBackend backend(launcher, plan, context, captured && block.shared);
  wd::run_block(backend, block, batch, plan.chunk.tokens, context.workspace);
}

}  // namespace wd::cuda
