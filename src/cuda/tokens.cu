// The embedding and the argmax. In both a block owns a token.
#include "cuda/ptx/portable.cuh"
#include "cuda/runtime/step_launches.h"

namespace wd::cuda {
namespace {

constexpr int kTokenWarps = 32;
constexpr int kTokenThreads = kTokenWarps * kWarpSize;

__global__ void __launch_bounds__(kTokenThreads) embed(const __grid_constant__ EmbedCall call) {
  wait_for_earlier_kernels();
  release_next_kernel();
  const int64_t id = call.tokens.ids.load_id(blockIdx.x, 0);
#pragma unroll 4
  for (int column = threadIdx.x; column < call.width; column += kTokenThreads) {
    call.y.row<uint16_t>(blockIdx.x)[column] = float_to_bf16(call.value(id, column));
  }
}

struct Best {
  uint32_t key;
  uint32_t column;

  [[nodiscard]] __device__ __forceinline__ Best of_warp() const {
    const uint32_t top = __reduce_max_sync(kAllLanes, key);
    return {top, __reduce_min_sync(kAllLanes, key == top ? column : ~0U)};
  }
};

template <wd_dtype Dtype>
__device__ __forceinline__ Best best_of_thread(const uint8_t* logits, int vocabulary) {
  constexpr int kBatch = 16;  // loads in flight
  Best best{0, 0};
#pragma unroll 1
  for (int first = threadIdx.x; first < vocabulary; first += kBatch * kTokenThreads) {
    // Columns past the end repeat the last, which then only ties with itself.
    const auto column = [&](int i) -> uint32_t { return min(first + i * kTokenThreads, vocabulary - 1); };
    uint32_t bits[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) bits[i] = load_bits(logits + column(i) * dtype_bytes(Dtype), Dtype);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const uint32_t key = argmax_key(decode_bits(bits[i], Dtype));
      if (key > best.key) best = {key, column(i)};
    }
  }
  return best;
}

__global__ void __launch_bounds__(kTokenThreads) argmax(const __grid_constant__ ArgmaxCall call) {
  __shared__ Best warps[kTokenWarps];
  wait_for_earlier_kernels();
  release_next_kernel();
  const uint8_t* logits = call.logits.row<uint8_t>(blockIdx.x);
  const int vocabulary = call.tokens.vocabulary;
  const Best own = call.logits.dtype == WD_BF16  ? best_of_thread<WD_BF16>(logits, vocabulary)
                   : call.logits.dtype == WD_F16 ? best_of_thread<WD_F16>(logits, vocabulary)
                                                 : best_of_thread<WD_F32>(logits, vocabulary);
  const Best of_warp = own.of_warp();
  if (lane_index() == 0) warps[threadIdx.x / kWarpSize] = of_warp;
  __syncthreads();
  const Best best = warps[lane_index()].of_warp();
  if (threadIdx.x == 0) call.tokens.ids.store_id(blockIdx.x, 0, best.column);
}

}  // namespace

void launch_embed(Launcher& launcher, const EmbedCall& call) {
  launcher.launch(embed, {dim3(call.tokens.count), kTokenWarps, 0, true}, call);
}

void launch_argmax(Launcher& launcher, const ArgmaxCall& call) {
  launcher.launch(argmax, {dim3(call.tokens.count), kTokenWarps, 0, true}, call);
}

}  // namespace wd::cuda
