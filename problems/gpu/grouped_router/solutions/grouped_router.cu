// A warp routes a token. Four lanes score each group, and a vote picks the best four groups. Their 128 experts are then
// dealt out again through shared memory, four to a lane, and the hardware's warp-wide maximum picks 8.
#include <warpforge.h>

#include <climits>

namespace {

constexpr int kExperts = 256;
constexpr int kGroups = 8;
constexpr int kKeptGroups = 4;
constexpr int kTop = 8;
constexpr float kRoutedScale = 2.5F;
constexpr int kWarps = 4;        // tune: 1 2 4 8 16
constexpr int kStreamLoads = 1;  // tune: 0 1

// Integers that order as the floats do, since the warp's one-instruction maximum takes only integers.
__device__ int ordered(float value) {
  const int bits = __float_as_int(value);
  return bits ^ ((bits >> 31) & 0x7fffffff);
}

struct alignas(8) Choice {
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
// best head gives it up. A vote finds that lane sooner than a second reduction would.
__device__ Choice top_eight(Choice (&own)[4], int lane) {
  order(own[0], own[1]), order(own[2], own[3]), order(own[0], own[2]), order(own[1], own[3]), order(own[1], own[2]);
  __shared__ Choice of_warps[kWarps][kTop];
  Choice* best = of_warps[threadIdx.y];
#pragma unroll
  for (int rank = 0; rank < kTop; ++rank) {
    const int key = __reduce_max_sync(~0U, own[0].key);
    const bool tied = own[0].key == key;
    const bool first = (__ballot_sync(~0U, tied) & ((1U << lane) - 1)) == 0;
    if (tied && first) {
      best[rank] = own[0];
      own[0] = own[1], own[1] = own[2], own[2] = own[3], own[3].key = INT_MIN;
    }
  }
  __syncwarp();
  return best[lane % kTop];
}

__device__ float sum_of_eight(float value) {
  for (int step = 4; step > 0; step /= 2) value += __shfl_xor_sync(~0U, value, step);
  return value;
}

__device__ float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }

// The sum of the two largest values that this lane and the three beside it hold.
__device__ float group_score(const float4 (&quads)[2]) {
  float best = -INFINITY, second = -INFINITY;
  for (const float4& quad : quads) {
    const float values[] = {quad.x, quad.y, quad.z, quad.w};
    for (const float value : values) second = fmaxf(second, fminf(best, value)), best = fmaxf(best, value);
  }
  for (int step = 1; step <= 2; step *= 2) {
    const float other_best = __shfl_xor_sync(~0U, best, step);
    second = fmaxf(fmaxf(second, __shfl_xor_sync(~0U, second, step)), fminf(best, other_best));
    best = fmaxf(best, other_best);
  }
  return best + second;
}

// A mask with bit 4 g set for each group g that is kept. A group's four lanes compare it with two groups each.
__device__ unsigned kept_groups(float score, int lane) {
  int ahead = 0;
  for (int half = 0; half < 2; ++half) {
    const int rival = half * kGroups / 2 + lane % 4;
    const float other = __shfl_sync(~0U, score, 4 * rival);
    const bool loses = other > score || (other == score && rival < lane / 4);
    ahead += __popc(__ballot_sync(~0U, loses) >> (lane & ~3) & 15);
  }
  return __ballot_sync(~0U, ahead < kKeptGroups) & 0x11111111;
}

__global__ void __launch_bounds__(32 * kWarps)
    route(const float4* logits, const float4* correction, int64_t tokens, float* weights, int* ids) {
  __shared__ float4 scores[kWarps][kExperts / 4], biased[kWarps][kExperts / 4];
  const int lane = threadIdx.x, warp = threadIdx.y;
  const int64_t token = int64_t{blockIdx.x} * kWarps + warp;
  if (token >= tokens) return;
  float4 quads[2], biases[2];
  for (int i = 0; i < 2; ++i) {
    const float4* from = logits + token * (kExperts / 4) + 2 * lane + i;
    quads[i] = kStreamLoads ? __ldcs(from) : __ldg(from);
    biases[i] = __ldg(correction + 2 * lane + i);
  }
  for (int i = 0; i < 2; ++i) {
    const float4 s = {sigmoid(quads[i].x), sigmoid(quads[i].y), sigmoid(quads[i].z), sigmoid(quads[i].w)};
    quads[i] = {s.x + biases[i].x, s.y + biases[i].y, s.z + biases[i].z, s.w + biases[i].w};
    scores[warp][2 * lane + i] = s;
    biased[warp][2 * lane + i] = quads[i];
  }
  unsigned kept = kept_groups(group_score(quads), lane);
  __syncwarp();
  Choice own[kKeptGroups];
  for (Choice& choice : own) {
    const int expert = (__ffs(kept) - 1) / 4 * 32 + lane;
    kept &= kept - 1;
    choice = {ordered(((const float*)biased[warp])[expert]), expert};
  }
  const int expert = top_eight(own, lane).expert;
  const float weight = ((const float*)scores[warp])[expert];
  const float total = sum_of_eight(weight);
  if (lane >= kTop) return;
  weights[token * kTop + lane] = __fdividef(kRoutedScale * weight, total);
  ids[token * kTop + lane] = expert;
}

}  // namespace

extern "C" void run(const wf_call* call) {
  const int64_t tokens = call->inputs[0].shape[0];
  if (tokens == 0) return;
  route<<<(tokens + kWarps - 1) / kWarps, dim3(32, kWarps), 0, (cudaStream_t)call->stream>>>(
      (const float4*)call->inputs[0].data, (const float4*)call->inputs[1].data, tokens, (float*)call->outputs[0].data,
      (int*)call->outputs[1].data);
}
