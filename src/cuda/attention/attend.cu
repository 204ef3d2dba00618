// y = softmax(scale * q k^T) v for one new token of each sequence.
//
// A block owns one head of k and v, up to 16 of the heads of q that use it, and one split of the visible keys. So each
// key and value is read once. Old ones do not depend on the kernel before, and are asked for before the wait. Where a
// sequence has several splits, they go to the workspace, and a second kernel adds them in order.
#include "cuda/attention/warp_keys.cuh"
#include "cuda/runtime/step_launches.h"

namespace wd::cuda {
namespace {

constexpr int kBufferAlignment = 1024;
constexpr int kMergeWarps = 4;

template <int HeadSize>
struct AttentionShared {
  uint8_t buffers[kAttentionWarps][kWarpKeyBytes];
  NewTokenBoard<HeadSize> board;
};

template <int HeadSize>
__device__ __forceinline__ Partial merge_warps(const AttentionShared<HeadSize>& shared, int head, int index) {
  const auto row = [&](int warp) {
    return (*reinterpret_cast<const WarpResult<HeadSize>*>(shared.buffers[warp]))[head];
  };
  Partial total;
#pragma unroll
  for (int warp = 0; warp < kAttentionWarps; ++warp) total.peak = fmaxf(total.peak, row(warp)[HeadSize]);
#pragma unroll
  for (int warp = 0; warp < kAttentionWarps; ++warp) {
    const float weight = power_of_two(row(warp)[HeadSize] - total.peak);
    total.mass = fmaf(weight, row(warp)[HeadSize + 1], total.mass);
    total.add(*reinterpret_cast<const float4*>(row(warp) + index), weight);
  }
  return total;
}

// The grid is (tiles of heads, sequences, splits).
template <int HeadSize>
__global__ void __launch_bounds__(kAttentionThreads, 3) attend(const __grid_constant__ AttentionLaunch work) {
  extern __shared__ __align__(kBufferAlignment) uint8_t shared_bytes[];
  auto& shared = *reinterpret_cast<AttentionShared<HeadSize>*>(shared_bytes);
  const AttentionCall& call = work.call;
  const Attention& attention = call.attention;
  if (!attention.read_early) wait_for_earlier_kernels();

  const int sequence = work.first_sequence + blockIdx.y;
  const int kv_head = blockIdx.x / work.plan.group_tiles;
  const int skipped_heads = blockIdx.x % work.plan.group_tiles * kTileHeads;
  const int first_head = kv_head * attention.group + skipped_heads;
  const int q_heads = min(kTileHeads, attention.group - skipped_heads);
  const Visible visible = call.visible(sequence);
  const int split_keys = work.plan.split_keys(visible.count());
  const int first = visible.first + blockIdx.z * split_keys;
  if (first >= visible.end) {
    if (blockIdx.z != 0) return;
    wait_for_earlier_kernels();
    auto* y = call.y.row<uint16_t>(sequence) + first_head * HeadSize;
    for (int i = threadIdx.x; i < q_heads * HeadSize; i += kAttentionThreads) y[i] = visible.faulty ? 0x7fc0 : 0;
    return;
  }

  const int end = min(first + split_keys, visible.end);
  const bool last = end == visible.end;
  WarpKeys<HeadSize> keys(call.cache, shared.buffers[warp_index()], sequence, kv_head, first, end, visible.end - 1);
  // Early, so that the output projection's weights stream in meanwhile. It reads nothing else before its own wait.
  release_next_kernel();
  if (static_cast<int>(threadIdx.x) < q_heads) work.prefetch_sink(first_head + threadIdx.x);
  const int64_t new_place = last && skipped_heads == 0 ? call.cache.offset_of(sequence, end - 1) : -1;
  NewToken<HeadSize> token(call, shared.board, sequence, kv_head, first_head, q_heads, last);
  wait_for_earlier_kernels();

  token.prepare(new_place < 0 ? new_place : new_place + kv_head * call.cache.head_stride);
  keys.attend(shared.board, q_heads, attention.scale * kLog2E);
  __syncthreads();
#pragma unroll 1
  for (int item = threadIdx.x * 4; item < q_heads * HeadSize; item += kAttentionThreads * 4) {
    const int head = first_head + item / HeadSize;
    const int index = item % HeadSize;
    const Partial total = merge_warps(shared, item / HeadSize, index);
    if (last && blockIdx.z == 0) {
      total.store_result(call, sequence, head, index);
      continue;
    }
    float* partial = work.partial(sequence, head, blockIdx.z);
    *reinterpret_cast<float4*>(partial + index) = total.sums;
    if (index == 0) *reinterpret_cast<float2*>(partial + HeadSize) = {total.peak, total.mass};
  }
}

// The grid is (heads, sequences), with a warp for each head.
__global__ void __launch_bounds__(kMergeWarps* kWarpSize) merge_splits(const __grid_constant__ AttentionLaunch work) {
  constexpr int kBatch = 16;  // splits whose sums are asked for at once
  static_assert(kMostSplits == 2 * kWarpSize);
  const AttentionCall& call = work.call;
  const int size = call.attention.head_size;
  release_next_kernel();
  if (!call.attention.read_early) wait_for_earlier_kernels();
  const int sequence = work.first_sequence + blockIdx.y;
  const int head = min(blockIdx.x * kMergeWarps + warp_index(), call.attention.heads);
  const int visible = call.visible(sequence).count();
  const int splits = ceil_div(visible, work.plan.split_keys(visible));
  const float* partials = work.partial(sequence, head, 0);
  if (head < call.attention.heads) work.prefetch_sink(head);
  wait_for_earlier_kernels();
  if (splits <= 1 || head == call.attention.heads) return;

  const int index = lane_index() * 4;
  float4 sums[kBatch];
  const auto load_sums = [&](int i, int split) {
    const uint4 bits =
        load_vector_or_zeros(partials + split * partial_floats(size) + index, split < splits && index < size);
    sums[i] = {float_from_bits(bits.x), float_from_bits(bits.y), float_from_bits(bits.z), float_from_bits(bits.w)};
  };
  float2 own[2];  // the peaks and masses of splits l and l + 32
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int split = lane_index() + i * kWarpSize;
    own[i] = {kNoScore, 0};
    if (split < splits) own[i] = *reinterpret_cast<const float2*>(partials + split * partial_floats(size) + size);
  }
#pragma unroll
  for (int i = 0; i < kBatch; ++i) load_sums(i, i);

  Partial total;
  total.peak = fmaxf(own[0].x, own[1].x);
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    total.peak = fmaxf(total.peak, __shfl_xor_sync(kAllLanes, total.peak, distance));
  }
  const float weights[2] = {power_of_two(own[0].x - total.peak), power_of_two(own[1].x - total.peak)};
  total.mass = warp_sum(fmaf(weights[0], own[0].y, weights[1] * own[1].y));
#pragma unroll 1
  for (int first = 0; first < splits; first += kBatch) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      total.add(sums[i], __shfl_sync(kAllLanes, first < kWarpSize ? weights[0] : weights[1], first + i));
      load_sums(i, first + kBatch + i);
    }
  }
  if (index < size) total.store_result(call, sequence, head, index);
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
    launcher.launch(merge_splits, {dim3(ceil_div(call.attention.heads, kMergeWarps), sequences), kMergeWarps, 0, true},
                    work);
  }
}

}  // namespace wd::cuda
