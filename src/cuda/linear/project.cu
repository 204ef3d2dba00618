// y = residual + scale * (factor * W gained + bias), where gained = BF16(gain * sum) and the factor is the norm's.
//
// A block owns a panel of rows for a group of up to 32 tokens. Weights do not depend on the kernel before, so each warp
// asks for its stages of them first, and only then waits. Each weight is read from memory once; every block reads its
// tokens' inputs from L2. The warps' sums meet in shared memory.
#include "cuda/linear/epilogue.cuh"
#include "cuda/linear/multiply.cuh"
#include "cuda/runtime/step_launches.h"
#include "format/formats.h"

namespace wd::cuda {
namespace {

// Asks L2 for the rest of each row, up to as much again as the warps hold.
template <class Build>
__device__ __forceinline__ void prefetch_rest(const LinearPlan& plan, const Panel& panel) {
  constexpr int kStageRowBytes = Build::kStageBytes / kTileRows;
  const Matrix& matrix = panel.own_matrix();
  const int row = panel.own_row(threadIdx.x / kTileRows);
  if (threadIdx.x >= Build::tiles(plan) * kTileRows || row >= matrix.rows) return;
  const int held = plan.depth * plan.summing_warps * kStageRowBytes;
  const int row_bytes = matrix.columns / kOctet * Build::Codec::Element::kBits;
  prefetch_to_l2(matrix.weights.at(0, row) + held, min(held, row_bytes - held));
}

template <class Build>
__global__ void __launch_bounds__(resident_linear_warps(Build::kMany) * kWarpSize, 1)
    project(const __grid_constant__ Projection work) {
  extern __shared__ __align__(kStageAlignment) uint8_t shared[];
  const LinearPlan& plan = work.plan;
  if (!work.call.linear.read_early) wait_for_earlier_kernels();

  const Panel panel(work);
  const FactsLoader<Build> facts(plan, panel);
  WarpProduct<Build> product(work, panel, shared, warp_index());
  if (plan.prefetches) prefetch_rest<Build>(plan, panel);
  facts.store(reinterpret_cast<RowFacts*>(shared + plan.facts));
  const int token = threadIdx.x / kTileRows;
  const auto wait = [] {
    __syncthreads();
    wait_for_earlier_kernels();
    release_next_kernel();
  };

  if constexpr (Build::kMany) {
    // The product needs every register, and the block has half a thread for each output of a tile.
    wait();
    product.request_inputs();
    product.multiply();
    Outputs<Build> first(work, panel, shared, token);
    Outputs<Build> second(work, panel, shared, token + blockDim.x / kTileRows);
    first.request();
    second.request();
    __syncthreads();
    first.store();
    second.store();
  } else {
    Outputs<Build> outputs(work, panel, shared, token);
    wait();
    product.request_inputs();
    outputs.request();
    product.multiply();
    __syncthreads();
    outputs.store();
  }
}

}  // namespace

void launch_projection(Launcher& launcher, const LinearCall& call, const LinearScratch& scratch) {
  const LinearPlan plan = plan_linear(call, launcher.gpu());
  const bool plain = call.input.plain();
  if (!plain) launch_norm(launcher, call.input, scratch, call.linear.read_early);
  const Projection work{call, plan, plain ? call.input.x : scratch.gained, plain ? nullptr : scratch.factors};
  with_codec(call.linear.format, [&]<class Codec>(Codec) {
    launcher.launch(plan.many() ? project<Build<Codec, kManyTokens>> : project<Build<Codec, kFewTokens>>,
                    {dim3(plan.panels() * plan.groups.divisor), plan.warps, plan.shared_bytes, true}, work);
  });
}

}  // namespace wd::cuda
