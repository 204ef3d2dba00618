// The embedding and the argmax. In both a block owns a token.
#include "cuda/ptx/loads.cuh"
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

__device__ __forceinline__ float larger_or_nan(float left, float right) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(left) : "f"(right));
  return left;
}

struct Best {
  uint32_t key;
  uint32_t column;

  [[nodiscard]] __device__ __forceinline__ Best of_warp() const {
    const uint32_t top = __reduce_max_sync(kAllLanes, key);
    return {top, __reduce_min_sync(kAllLanes, key == top ? column : ~0U)};
  }
};

// A thread first finds its best vector of 16 bytes, with one instruction a value, and then looks into that one alone.
template <wd_dtype Dtype>
__device__ __forceinline__ Best best_of_thread(const uint8_t* logits, int vocabulary) {
  constexpr int kBytes = dtype_bytes(Dtype);
  constexpr int kValues = sizeof(uint4) / kBytes;
  const int unaligned =
      min(vocabulary, static_cast<int>(-reinterpret_cast<uintptr_t>(logits) % sizeof(uint4)) / kBytes);
  const int vectors = (vocabulary - unaligned) / kValues;
  const auto* first = reinterpret_cast<const uint4*>(logits + unaligned * kBytes);
  Best vector{0, 0};
#pragma unroll 8
  for (int i = threadIdx.x; i < vectors; i += kTokenThreads) {
    const uint4 words = first[i];
    float largest = -INFINITY;
    for (const uint32_t word : {words.x, words.y, words.z, words.w}) {
      largest = larger_or_nan(largest, decode_real(word, Dtype));
      if (kBytes == 2) largest = larger_or_nan(largest, decode_real(word >> 16, Dtype));
    }
    if (argmax_key(largest) > vector.key)
      vector = {argmax_key(largest), static_cast<uint32_t>(unaligned + i * kValues)};
  }

  Best best{0, 0};
  const auto look_at = [&](uint32_t column) {
    const uint32_t key = argmax_key(load_real(logits + column * kBytes, Dtype));
    if (key > best.key) best = {key, column};
  };
  const int last = unaligned + vectors * kValues + threadIdx.x;
  if (static_cast<int>(threadIdx.x) < unaligned) look_at(threadIdx.x);
#pragma unroll
  for (int i = 0; i < kValues && vector.key != 0; ++i) look_at(vector.column + i);
  if (last < vocabulary) look_at(last);
  return best;
}

__global__ void __launch_bounds__(kTokenThreads, 1) argmax(const __grid_constant__ ArgmaxCall call) {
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
