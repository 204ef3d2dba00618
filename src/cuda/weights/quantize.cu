// Launches the passes of format/quantize.h. blockIdx.y is the expert throughout. Dequantising reads each code once and
// writes 512 contiguous bytes a warp.
#include <algorithm>

#include "cuda/runtime/check.h"
#include "cuda/weights/quantize.h"
#include "format/formats.h"

namespace wd::cuda {
namespace {

constexpr int kLanes = 32;
constexpr int kWarps = 8;
constexpr int kThreads = kLanes * kWarps;
constexpr int kLargestTeam = 1024;
constexpr int64_t kMaxBlocks = 1 << 20;
constexpr int64_t kLargestSoloBlock = 256;  // weights under one scale

struct BlockTeam {
  static __device__ int rank() { return threadIdx.x; }
  static __device__ int size() { return blockDim.x; }
  static __device__ Extent merged(const Extent& extent) {
    __shared__ uint32_t of_warp[2][kLanes];
    const uint32_t negative = __reduce_max_sync(~0U, extent.negative);
    const uint32_t positive = __reduce_max_sync(~0U, extent.positive);
    __syncthreads();  // the last call's readers are done
    if (rank() % kLanes == 0) {
      of_warp[0][rank() / kLanes] = negative;
      of_warp[1][rank() / kLanes] = positive;
    }
    __syncthreads();
    Extent all;
    for (int warp = 0; warp < size() / kLanes; ++warp) all.merge({of_warp[0][warp], of_warp[1][warp]});
    return all;
  }
};

template <class Codec>
__global__ void __launch_bounds__(kLargestTeam) global_scale_kernel(const QuantizeJob job) {
  quantize_global_scale<Codec, BlockTeam>(job, blockIdx.y);
}

template <class Codec, class Team>
__global__ void __launch_bounds__(kLargestTeam) scale_kernel(const QuantizeJob job) {
  const ScaleTasks<Codec> tasks(job.matrix);
  const int64_t teams_a_block = blockDim.x / Team::size();
  const int64_t first = blockIdx.x * teams_a_block + threadIdx.x / Team::size();
  for (int64_t task = first; task < int64_t{tasks.rows()} * tasks.block_columns; task += gridDim.x * teams_a_block) {
    quantize_scales<Codec, Team>(job, blockIdx.y, static_cast<int>(task / tasks.block_columns),
                                 static_cast<int>(task % tasks.block_columns));
  }
}

// One warp a row.
template <class Codec, bool Dequantize>
__global__ void __launch_bounds__(kThreads) octet_kernel(const QuantizeJob job) {
  const int row = blockIdx.x * kWarps + threadIdx.x / kLanes;
  if (row >= job.matrix.rows) return;
#pragma unroll 1
  for (int column = threadIdx.x % kLanes * kOctet; column < job.matrix.columns; column += kLanes * kOctet) {
    if constexpr (Dequantize) {
      dequantize_octet<Codec>(job, blockIdx.y, row, column);
    } else {
      quantize_octet<Codec>(job, blockIdx.y, row, column);
    }
  }
}

void launch(void (*kernel)(QuantizeJob), int64_t blocks, int threads, const wd_context& context, QuantizeJob job) {
  void* arguments[] = {&job};
  const dim3 grid(static_cast<unsigned>(std::min(blocks, kMaxBlocks)), job.experts);
  check(cudaLaunchKernel(reinterpret_cast<const void*>(kernel), grid, dim3(threads), arguments, 0,
                         static_cast<cudaStream_t>(context.stream)),
        "launching a quantiser");
}

template <class Codec>
void launch_scales(const wd_context& context, const QuantizeJob& job) {
  const Matrix& matrix = job.matrix;
  const ScaleTasks<Codec> tasks(matrix);
  const int64_t count = int64_t{tasks.rows()} * tasks.block_columns;
  const int64_t weights = int64_t{std::min(matrix.rows, 1 << matrix.block_rows_log2)} *
                          std::min(matrix.columns, 1 << matrix.block_columns_log2);
  if (weights <= kLargestSoloBlock) {
    launch(scale_kernel<Codec, SoloTeam>, ceil_div<int64_t>(count, kThreads), kThreads, context, job);
  } else {
    launch(scale_kernel<Codec, BlockTeam>, count, count == 1 ? kLargestTeam : kThreads, context, job);
  }
}

void require_all_on_device(const QuantizeJob& job, const char* dense, const char* projection) {
  require_on_device(job.dense.data, dense, "data");
  require_on_device(job.matrix.weights.data, projection, "weights");
  require_on_device(job.matrix.scales.data, projection, "scales");
  require_on_device(job.matrix.zero_points.data, projection, "zero_points");
  require_on_device(job.matrix.global_scales.data, projection, "global_scales");
}

}  // namespace

void quantize(const wd_context& context, const QuantizeJob& job) {
  require_all_on_device(job, "source", "target");
  with_checkpoint_codec(job.format, [&]<class Codec>(Codec) {
    if (job.matrix.global_scales.data != nullptr) launch(global_scale_kernel<Codec>, 1, kLargestTeam, context, job);
    if constexpr (Codec::kScaled) launch_scales<Codec>(context, job);
    launch(octet_kernel<Codec, false>, ceil_div(job.matrix.rows, kWarps), kThreads, context, job);
  });
}

void dequantize(const wd_context& context, const QuantizeJob& job) {
  require_all_on_device(job, "target", "source");
  with_checkpoint_codec(job.format, [&]<class Codec>(Codec) {
    launch(octet_kernel<Codec, true>, ceil_div(job.matrix.rows, kWarps), kThreads, context, job);
  });
}

}  // namespace wd::cuda
