// Launches the row functions of format/pack.h. blockIdx.y is the expert throughout. Packing happens once, so a thread
// simply takes a row; unpacking serves every prefill, and a warp takes one.
#include <memory>

#include "cuda/runtime/check.h"
#include "cuda/weights/pack.h"

namespace wd::cuda {
namespace {

constexpr int kLanes = 32;
constexpr int kThreads = 128;

struct WarpTeam {
  static __device__ int rank() { return threadIdx.x % kLanes; }
  static __device__ int size() { return kLanes; }
  static __device__ void order_stores() { __syncwarp(); }
};

__global__ void __launch_bounds__(kThreads) plan_kernel(const __grid_constant__ QuantizeJob job, RowPlan* plans) {
  const int row = blockIdx.x * kThreads + threadIdx.x;
  if (row >= job.matrix.rows) return;
  plans[int64_t{blockIdx.y} * job.matrix.rows + row] = plan_row(job.dense.at(blockIdx.y, row), job.matrix.columns);
}

__global__ void __launch_bounds__(kThreads) pack_kernel(const __grid_constant__ QuantizeJob job, const RowPlan* plans) {
  const int row = blockIdx.x * kThreads + threadIdx.x;
  if (row < job.matrix.rows) pack_row(job, blockIdx.y, row, plans[int64_t{blockIdx.y} * job.matrix.rows + row]);
}

__global__ void __launch_bounds__(kThreads) unpack_kernel(const __grid_constant__ QuantizeJob job) {
  const int row = (blockIdx.x * kThreads + threadIdx.x) / kLanes;
  if (row < job.matrix.rows) unpack_row<WarpTeam>(job, blockIdx.y, row);
}

cudaStream_t stream_of(const wd_context& context) { return static_cast<cudaStream_t>(context.stream); }

template <class... Extras>
void launch(void (*kernel)(QuantizeJob, Extras...), int row_threads, const wd_context& context, QuantizeJob job,
            Extras... extras) {
  void* arguments[] = {&job, &extras...};
  const dim3 grid(ceil_div(job.matrix.rows * row_threads, kThreads), job.experts);
  check(cudaLaunchKernel(reinterpret_cast<const void*>(kernel), grid, dim3(kThreads), arguments, 0, stream_of(context)),
        "launching a packer");
}

using DevicePlans = std::unique_ptr<RowPlan, cudaError_t (*)(void*)>;

DevicePlans allocate_plans(const wd_context& context, size_t bytes) {
  cudaStreamCaptureStatus capture{};
  check(cudaStreamIsCapturing(stream_of(context), &capture), "checking context.stream");
  if (capture != cudaStreamCaptureStatusNone) check(cudaErrorStreamCaptureUnsupported, "packing on context.stream");
  void* plans = nullptr;
  check(cudaMalloc(&plans, bytes), "allocating a packer's scratch memory");
  return {static_cast<RowPlan*>(plans), cudaFree};
}

void require_all_on_device(const Matrix& matrix, const char* name) {
  require_on_device(matrix.weights.data, name, "weights");
  require_on_device(matrix.scales.data, name, "scales");
  require_on_device(matrix.global_scales.data, name, "global_scales");
  require_on_device(matrix.exceptions.records.data, name, "exceptions");
  require_on_device(matrix.exceptions.list, name, "exception_list");
}

}  // namespace

void plan_rows(const wd_context& context, const QuantizeJob& job, std::span<RowPlan> plans) {
  const DevicePlans scratch = allocate_plans(context, plans.size_bytes());
  require_on_device(job.dense.data, "source", "data");
  launch(plan_kernel, 1, context, job, scratch.get());
  check(cudaMemcpyAsync(plans.data(), scratch.get(), plans.size_bytes(), cudaMemcpyDeviceToHost, stream_of(context)),
        "fetching a packer's plans");
  check(cudaStreamSynchronize(stream_of(context)), "measuring weights");
}

void pack(const wd_context& context, const QuantizeJob& job, std::span<const RowPlan> plans) {
  require_all_on_device(job.matrix, "target");
  const DevicePlans scratch = allocate_plans(context, plans.size_bytes());
  check(cudaMemcpyAsync(scratch.get(), plans.data(), plans.size_bytes(), cudaMemcpyHostToDevice, stream_of(context)),
        "sending a packer's plans");
  launch(pack_kernel, 1, context, job, static_cast<const RowPlan*>(scratch.get()));
  check(cudaStreamSynchronize(stream_of(context)), "packing weights");
}

void unpack(const wd_context& context, const QuantizeJob& job) {
  require_on_device(job.dense.data, "target", "data");
  require_all_on_device(job.matrix, "source");
  launch(unpack_kernel, kLanes, context, job);
}

}  // namespace wd::cuda
