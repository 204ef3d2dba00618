// y = softmax(scale * q k^T) v for one new token of each sequence.
//
// A block owns one head of k and v, up to 8 of the heads of q that use it, and one split of the visible keys. Old keys
// and values do not depend on the kernel before, and are asked for before the wait. Where a sequence has several
// splits, their partial results go to the workspace, and a second kernel merges them.
#include "cuda/attention/warp_keys.cuh"
#include "cuda/runtime/step_launches.h"

namespace wd::cuda {
namespace {

constexpr int kBufferAlignment = 1024;
constexpr int kWarpSplits = 4;  // that a warp of the second kernel merges
constexpr int kMostMergeWarps = kMostSplits / kWarpSplits;

template <int HeadSize>
struct AttentionShared {
  uint8_t buffers[kAttentionWarps][kWarpKeyBytes];
  NewTokenBoard<HeadSize> board;
};

// The grid is (tiles of heads, sequences, splits). A block fits beside two of a projection's.
template <int HeadSize>
__global__ void __launch_bounds__(kAttentionThreads, 3) attend(const __grid_constant__ AttentionLaunch work) {
  extern __shared__ __align__(kBufferAlignment) uint8_t shared_bytes[];
  auto& shared = *reinterpret_cast<AttentionShared<HeadSize>*>(shared_bytes);
  const AttentionCall& call = work.call;
  const Attention& attention = call.attention;
  if (!attention.read_early) wait_for_earlier_kernels();

  const int kv_head = blockIdx.x / work.plan.group_tiles;
  const int skipped_heads = blockIdx.x % work.plan.group_tiles * kTileHeads;
  const HeadTile tile{work.first_sequence + static_cast<int>(blockIdx.y), kv_head,
                      kv_head * attention.group + skipped_heads, min(kTileHeads, attention.group - skipped_heads)};
  const Visible visible = call.visible(tile.sequence);
  const int split_keys = work.plan.split_keys(visible.count());
  const int first = visible.first + blockIdx.z * split_keys;
  if (first >= visible.end) {
    if (blockIdx.z != 0) return;
    wait_for_earlier_kernels();
    auto* y = call.y.row<uint16_t>(tile.sequence) + tile.first_head * HeadSize;
#pragma unroll 1
    for (int i = threadIdx.x; i < tile.q_heads * HeadSize; i += kAttentionThreads) y[i] = visible.faulty ? 0x7fc0 : 0;
    return;
  }

  const int end = min(first + split_keys, visible.end);
  const int own_head = threadIdx.x * 4 / HeadSize;
  const int index = threadIdx.x * 4 % HeadSize;
  const int head = tile.first_head + min(own_head, tile.q_heads - 1);
  const Result result(call, tile.sequence, head, index);
  NewToken<HeadSize> token(call, tile);
  const int warp = warp_index();
  WarpKeys<HeadSize> keys(call.cache, tile, shared.buffers[warp], first + warp * kStepKeys, end, visible.end - 1);
  const bool stores = end == visible.end && skipped_heads == 0;
  const int64_t place = stores ? call.cache.offset_of(tile.sequence, end - 1) : -1;
  float* partial = pinned(visible.count() <= split_keys ? nullptr : work.partial(tile.sequence, head, blockIdx.z));
  token.aim(shared.board, place < 0 ? place : place + kv_head * call.cache.head_stride);
  // Early, so that the output projection's weights stream in meanwhile. It reads nothing else before its own wait.
  release_next_kernel();
  wait_for_earlier_kernels();

  token.prepare(shared.board);
  keys.attend(shared.board, attention.scale * kLog2E);
  __syncthreads();
  if (own_head >= tile.q_heads) return;
  const Partial total = Partial::merged<kAttentionWarps>(
      reinterpret_cast<const float*>(shared.buffers) + own_head * partial_floats(HeadSize),
      kWarpKeyBytes / sizeof(float), kAttentionWarps, HeadSize, index);
  if (partial == nullptr) {
    result.store(total);
  } else {
    total.store(partial, HeadSize, index);
  }
}

// The grid is (heads, sequences).
__global__ void __launch_bounds__(kMostMergeWarps* kWarpSize, 2)
    merge_splits(const __grid_constant__ AttentionLaunch work) {
  constexpr int kStride = partial_floats(kLargestHead);
  __shared__ __align__(16) float warps[kMostMergeWarps][kStride];
  const AttentionCall& call = work.call;
  const int size = call.attention.head_size;
  release_next_kernel();
  if (!call.attention.read_early) wait_for_earlier_kernels();
  const int sequence = work.first_sequence + blockIdx.y;
  const int visible = call.visible(sequence).count();
  const int splits = ceil_div(visible, work.plan.split_keys(visible));
  const int warp = warp_index();
  if (warp != 0 && splits <= kWarpSplits) return;
  const int index = lane_index() * 4 % size;  // with small heads, the upper lanes repeat the lower
  const Result result(call, sequence, blockIdx.x, index);
  const float* partials = pinned(work.partial(sequence, blockIdx.x, warp * kWarpSplits));
  const int own_splits = pinned(splits - warp * kWarpSplits);
  wait_for_earlier_kernels();
  if (splits <= 1) return;

  Partial total = Partial::merged<kWarpSplits>(partials, partial_floats(size), own_splits, size, index);
  // Each round leaves a quarter as many.
#pragma unroll 1
  for (int count = ceil_div(splits, kWarpSplits); count > 1; count = ceil_div(count, kWarpSplits)) {
    __syncthreads();
    if (lane_index() * 4 < size) total.store(warps[warp], size, index);
    __syncthreads();
    total = Partial::merged<kWarpSplits>(warps[0] + warp * kWarpSplits * kStride, kStride, count - warp * kWarpSplits,
                                         size, index);
  }
  if (warp == 0 && lane_index() * 4 < size) result.store(total);
}

template <int HeadSize>
void launch_attend(Launcher& launcher, const AttentionLaunch& work, int sequences) {
  const dim3 blocks(work.call.attention.kv_heads * work.plan.group_tiles, sequences, work.plan.splits);
  launcher.launch(attend<HeadSize>, {blocks, kAttentionWarps, sizeof(AttentionShared<HeadSize>), true}, work);
}

}  // namespace

void launch_attention(Launcher& launcher, const AttentionCall& call, const AttentionPlan& plan, void* workspace) {
  for (int64_t first = 0; first < call.tokens; first += plan.chunk_tokens) {
    const AttentionLaunch work{call, plan, static_cast<int>(first), static_cast<float*>(workspace)};
    const auto sequences = static_cast<int>(std::min<int64_t>(plan.chunk_tokens, call.tokens - first));
    (call.attention.head_size == 64 ? launch_attend<64> : launch_attend<128>)(launcher, work, sequences);
    if (plan.splits == 1) continue;
    launcher.launch(merge_splits, {dim3(call.attention.heads, sequences), ceil_div(plan.splits, kWarpSplits), 0, true},
                    work);
  }
}

}  // namespace wd::cuda
