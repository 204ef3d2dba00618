// One pass, with a running maximum and sum. When there are too few rows to fill the card, a cluster of blocks shares a
// row. Each sends its sum to the first block's shared memory with an asynchronous store, which needs no fence, so there
// is still one launch and no scratch buffer.
#include <cuda_bf16.h>
#include <warpforge.h>

#include <cuda/ptx>

namespace {

namespace ptx = cuda::ptx;

constexpr int kVocabulary = 128256;
constexpr int kRowPacks = kVocabulary / 8;
constexpr int kThreadsForFew = 256;   // tune: 128 256 512
constexpr int kThreadsForMany = 512;  // tune: 256 512 1024
constexpr int kPacks = 4;             // tune: 2 4 8
constexpr int kWantedBlocks = 256;    // tune: 128 256 512 1024 2048
constexpr int kWantedInWaves = 2048;  // tune: 1024 2048 4096
constexpr int kLargestCluster = 16;   // tune: 8 16
constexpr int kStreamLoads = 1;       // tune: 0 1
constexpr float kLog2E = 1.44269504F;

union Pack {
  uint4 bits;
  __nv_bfloat162_raw pairs[4];
};

__device__ float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Stands for sum * 2^shift.
struct alignas(8) Mass {
  float shift;
  float sum;
};

// Finite, so that a stretch of masked logits gives 0 and not NaN.
constexpr float kLowestShift = -1e30F;

__device__ Mass warp_total(Mass own) {
  float shift = own.shift;
  for (int step = 16; step > 0; step /= 2) shift = fmaxf(shift, __shfl_xor_sync(~0U, shift, step));
  float sum = own.sum * fast_exp2(own.shift - shift);
  for (int step = 16; step > 0; step /= 2) sum += __shfl_xor_sync(~0U, sum, step);
  return {shift, sum};
}

__device__ void add(Mass& mass, const Pack (&packs)[kPacks]) {
  __nv_bfloat162 largest = packs[0].pairs[0];
  for (const Pack& pack : packs) {
    for (const __nv_bfloat162 pair : pack.pairs) largest = __hmax2(largest, pair);
  }
  const float shift = fmaxf(mass.shift, kLog2E * fmaxf(__low2float(largest), __high2float(largest)));
  float2 sums = {mass.sum * fast_exp2(mass.shift - shift), 0};
  for (const Pack& pack : packs) {
    for (const __nv_bfloat162 pair : pack.pairs) {
      sums.x += fast_exp2(fmaf(__low2float(pair), kLog2E, -shift));
      sums.y += fast_exp2(fmaf(__high2float(pair), kLog2E, -shift));
    }
  }
  mass = {shift, sums.x + sums.y};
}

template <int kThreads>
__global__ void __launch_bounds__(kThreads) logprob(const __nv_bfloat16* logits, const int64_t* targets, float* out) {
  __shared__ Mass of_warp[kThreads / 32], of_block[kLargestCluster];
  __shared__ uint64_t arrivals;
  const int blocks = __clusterSizeInBlocks(), rank = __clusterRelativeBlockRank(), thread = threadIdx.x;
  if (thread == 0) {
    ptx::mbarrier_init(&arrivals, 1);
    ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, &arrivals,
                                   blocks * sizeof(Mass));
    ptx::fence_mbarrier_init(ptx::sem_release, ptx::scope_cluster);
  }
  __cluster_barrier_arrive_relaxed();
  const int64_t token = __clusterIdx().x;
  const __nv_bfloat16* row = logits + token * kVocabulary;
  const int64_t target = targets[token];
  const int share = kRowPacks / blocks;
  const uint4* own = (const uint4*)row + rank * share;
  Mass mass = {kLowestShift, 0};
  for (int first = thread; first < share; first += kThreads * kPacks) {
    constexpr unsigned kMasked = 0xff80ff80;  // two of -infinity
    Pack packs[kPacks];
    for (int p = 0; p < kPacks; ++p) {
      const int at = first + p * kThreads;
      packs[p].bits = {kMasked, kMasked, kMasked, kMasked};
      if (at < share) packs[p].bits = kStreamLoads ? __ldcs(own + at) : __ldg(own + at);
    }
    add(mass, packs);
  }
  const __nv_bfloat16 chosen = row[target];
  mass = warp_total(mass);
  if (thread % 32 == 0) of_warp[thread / 32] = mass;
  __syncthreads();
  __cluster_barrier_wait();  // the first block's barrier is ready
  if (thread >= 32) return;
  mass = warp_total(thread < kThreads / 32 ? of_warp[thread] : Mass{kLowestShift, 0});
  if (thread == 0) {
    const float message[] = {mass.shift, mass.sum};
    ptx::st_async((float*)__cluster_map_shared_rank(of_block + rank, 0), message,
                  (uint64_t*)__cluster_map_shared_rank(&arrivals, 0));
  }
  if (rank != 0) return;
  while (!ptx::mbarrier_try_wait_parity(&arrivals, 0)) {
  }
  mass = warp_total(thread < blocks ? of_block[thread] : Mass{kLowestShift, 0});
  if (thread == 0) out[token] = __bfloat162float(chosen) - (mass.shift + __log2f(mass.sum)) * (1 / kLog2E);
}

}  // namespace

extern "C" void run(const wf_call* call) {
  const int64_t tokens = call->inputs[0].shape[0];
  if (tokens == 0) return;
  // Several waves of short blocks end together, but one wave is best kept to one.
  const bool few = tokens < kWantedBlocks;
  const int wanted = few ? kWantedBlocks : kWantedInWaves;
  unsigned blocks = 1;
  while (blocks < kLargestCluster && tokens * blocks < wanted) blocks *= 2;
  const auto kernel = few ? logprob<kThreadsForFew> : logprob<kThreadsForMany>;
  cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1);
  cudaLaunchAttribute cluster = {cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {blocks, 1, 1};
  const cudaLaunchConfig_t config = {
      dim3(tokens * blocks), dim3(few ? kThreadsForFew : kThreadsForMany), 0, (cudaStream_t)call->stream, &cluster, 1};
  cudaLaunchKernelEx(&config, kernel, (const __nv_bfloat16*)call->inputs[0].data, (const int64_t*)call->inputs[1].data,
                     (float*)call->outputs[0].data);
}
