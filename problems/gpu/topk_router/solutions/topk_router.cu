// Softmax keeps the order, and its denominator cancels in the renormalisation. So a warp picks a token's 8 largest
// logits with the hardware's warp-wide maximum, and takes only 8 exponentials.
#include <warpforge.h>

#include <climits>

namespace {

constexpr int kExperts = 128;
constexpr int kTop = 8;
constexpr int kWarps = 4;        // tune: 1 2 4 8 16
constexpr int kStreamLoads = 1;  // tune: 0 1

// Integers that order as the floats do, since the warp's one-instruction maximum takes only integers.
__device__ int ordered(float value) {
  const int bits = __float_as_int(value);
  return bits ^ ((bits >> 31) & 0x7fffffff);
}

struct Choice {
  int key;
  int expert;
};

__device__ void order(Choice& high, Choice& low) {
  const Choice first = high;
  const bool swap = low.key > high.key;
  high = swap ? low : first;
  low = swap ? first : low;
}

// Lane i gets the i-th best of the warp's 128 choices, for i under 8. Each lane sorts its four, and the lane with the
// best head gives it up.
__device__ Choice top_eight(Choice (&own)[4], int lane) {
  order(own[0], own[1]), order(own[2], own[3]), order(own[0], own[2]), order(own[1], own[3]), order(own[1], own[2]);
  Choice result = {};
#pragma unroll
  for (int rank = 0; rank < kTop; ++rank) {
    const int key = __reduce_max_sync(~0U, own[0].key);
    const int expert = __reduce_min_sync(~0U, own[0].key == key ? own[0].expert : kExperts);
    if (lane == rank) result = {key, expert};
    if (own[0].expert == expert) own[0] = own[1], own[1] = own[2], own[2] = own[3], own[3].key = INT_MIN;
  }
  return result;
}

__device__ float sum_of_eight(float value) {
  for (int step = 4; step > 0; step /= 2) value += __shfl_xor_sync(~0U, value, step);
  return value;
}

__global__ void __launch_bounds__(32 * kWarps) route(const float4* logits, int64_t tokens, float* weights, int* ids) {
  const int lane = threadIdx.x;
  const int64_t token = int64_t{blockIdx.x} * kWarps + threadIdx.y;
  if (token >= tokens) return;
  const float4* from = logits + token * 32 + lane;
  const float4 four = kStreamLoads ? __ldcs(from) : __ldg(from);
  Choice own[] = {{ordered(four.x), 4 * lane},
                  {ordered(four.y), 4 * lane + 1},
                  {ordered(four.z), 4 * lane + 2},
                  {ordered(four.w), 4 * lane + 3}};
  const Choice choice = top_eight(own, lane);
  const float logit = __int_as_float(ordered(__int_as_float(choice.key)));  // `ordered` is its own inverse
  const float weight = __expf(logit - __shfl_sync(~0U, logit, 0));
  const float total = sum_of_eight(weight);
  if (lane >= kTop) return;
  weights[token * kTop + lane] = __fdividef(weight, total);
  ids[token * kTop + lane] = choice.expert;
}

}  // namespace

extern "C" void run(const wf_call* call) {
  const int64_t tokens = call->inputs[0].shape[0];
  if (tokens == 0) return;
  route<<<(tokens + kWarps - 1) / kWarps, dim3(32, kWarps), 0, (cudaStream_t)call->stream>>>(
      (const float4*)call->inputs[0].data, tokens, (float*)call->outputs[0].data, (int*)call->outputs[1].data);
}
