#include "ops/moe/backend.h"

#include "base/error.h"
#include "cuda/experts/select.h"
#include "cuda/experts/tuning_table.h"
#include "cuda/router/launch.h"
#include "cuda/runtime/check.h"
#include "cuda/runtime/device.h"
#include "cuda/runtime/launcher.h"

namespace wd::cuda {
namespace {

// Below this width most of a tile's stage would be padding.
constexpr int kNarrowestTileLayer = 64;

std::optional<Tuning> explicit_tuning(const wd_context& context) {
  if (context.tuning == nullptr || *context.tuning == '\0') return std::nullopt;
  return parse_tuning(context.tuning);
}

class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(const wd_context& context)
      : launcher_(context),
        kernel_(static_cast<wd_kernel>(context.kernel)),
        tuning_(explicit_tuning(context)),
        batch_invariant_(context.batch_invariant != 0) {}

  void convert(const ConvertStep& step) override { launch_convert(launcher_, step); }
  void linear(const LinearStep& step) override { launch_linear(launcher_, step); }
  void select(const SelectStep& step) override { launch_select(launcher_, step); }

  void route(const RouteStep& step) override {
    if (step.logits.x.dtype != WD_BF16 || step.logits.weights.dtype != WD_BF16 || step.partial_sums.data == nullptr) {
      Backend::route(step);
      return;
    }
    RouteStep in_bf16 = step;
    if (step.gate && step.gate->weights.dtype != WD_BF16) in_bf16.gate.reset();
    launch_router_matmul(launcher_, in_bf16);
    launch_select(launcher_, in_bf16);
    if (step.gate && !in_bf16.gate) linear(*step.gate);
  }

  void experts(const ExpertsStep& step) override {
    const Tuning tuning = tuning_ ? *tuning_ : tabled_tuning(step, current_card);
    const bool narrow = step.experts.hidden < kNarrowestTileLayer && step.experts.intermediate < kNarrowestTileLayer;
    const bool scalar = kernel_ == WD_KERNEL_SCALAR || (kernel_ == WD_KERNEL_AUTO && narrow);
    if (!scalar && step.pair_outputs.data != nullptr && prefers_ring(step, tuning, batch_invariant_) &&
        has_ring_kernel(launcher_)) {
      if (const std::optional<RingPlan> plan = plan_ring(step, launcher_.gpu(), tuning)) {
        if (const std::optional<BurstPlans> burst = plan_burst(step, launcher_.gpu(), tuning)) {
          launch_burst(launcher_, step, *burst);
        } else {
          launch_ring(launcher_, step, *plan);
        }
        return;
      }
    }
    if (scalar) {
      launch_scalar(launcher_, step);
      return;
    }
    const std::optional<TilePlan> plan = plan_tiles(step, launcher_.gpu(), tuning);
    if (!plan) {
      fail(ErrorKind::kUnsupported, "the tile kernels need more than this GPU's {} bytes of shared memory a block",
           launcher_.gpu().shared_bytes_per_block);
    }
    ExpertsStep tiled = step;
    if (!step.experts.activation.gated()) tiled.experts.gate = step.experts.up;
    std::visit([&](const auto& kernel) { launch_gate_up(launcher_, tiled, kernel); }, plan->gate_up);
    std::visit([&](const auto& kernel) { launch_down(launcher_, tiled, kernel); }, plan->down);
  }

 private:
  Launcher launcher_;
  wd_kernel kernel_;
  std::optional<Tuning> tuning_;
  bool batch_invariant_;
};

void check_pointers(const Matrix& matrix, const char* name) {
  require_on_device(matrix.weights.data, name, "weights");
  require_on_device(matrix.scales.data, name, "scales");
  require_on_device(matrix.zero_points.data, name, "zero_points");
  require_on_device(matrix.global_scales.data, name, "global_scales");
  require_on_device(matrix.bias.data, name, "bias");
  require_on_device(matrix.exceptions.records.data, name, "exceptions");
  require_on_device(matrix.exceptions.list, name, "exception_list");
}

void check_pointers(const Experts& experts, const ExpertsNames& names) {
  check_pointers(experts.gate, names.gate);
  check_pointers(experts.up, names.up);
  check_pointers(experts.down, names.down);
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

bool capturing(const wd_context& context) {
  cudaStreamCaptureStatus status{};
  check(cudaStreamIsCapturing(static_cast<cudaStream_t>(context.stream), &status), "checking context.stream");
  return status != cudaStreamCaptureStatusNone;
}

}  // namespace

void run_block(const wd_context& context, const Block& block, const Batch& batch) {
  CudaBackend backend(context);
  // Memory that a graph allocates does not exist yet while it is captured.
  if (!capturing(context)) check_pointers(context, block, batch);
  wd::run_block(backend, block, batch, context.workspace, context.workspace_bytes);
}

}  // namespace wd::cuda
