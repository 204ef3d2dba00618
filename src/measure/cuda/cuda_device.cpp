#include <cuda_runtime_api.h>

#include <type_traits>

#include "base/error.h"
#include "measure/cuda/kernels.h"
#include "measure/device.h"

namespace wd::measure {
namespace {

void succeed(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  fail(ErrorKind::kDevice, "CUDA failed while {}: {}", action, cudaGetErrorString(status));
}

template <class Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, cudaError_t (*)(Handle)>;

Owned<cudaStream_t> new_stream() {
  cudaStream_t stream = nullptr;
  succeed(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "opening the GPU");
  return {stream, cudaStreamDestroy};
}

Owned<cudaEvent_t> new_event() {
  cudaEvent_t event = nullptr;
  succeed(cudaEventCreate(&event), "creating an event");
  return {event, cudaEventDestroy};
}

Memory allocate_on_gpu(size_t bytes) {
  void* data = nullptr;
  succeed(cudaMalloc(&data, bytes), "allocating memory");
  return {static_cast<uint8_t*>(data), [](uint8_t* memory) { cudaFree(memory); }};
}

Owned<cudaGraphExec_t> capture(cudaStream_t stream, int calls, const std::function<void(int)>& call) {
  cudaGraph_t graph = nullptr;
  succeed(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal), "starting a graph");
  try {
    for (int index = 0; index < calls; ++index) call(index);
  } catch (...) {
    if (cudaStreamEndCapture(stream, &graph) == cudaSuccess) cudaGraphDestroy(graph);
    cudaGetLastError();
    throw;
  }
  succeed(cudaStreamEndCapture(stream, &graph), "capturing a graph");
  const Owned<cudaGraph_t> owner(graph, cudaGraphDestroy);
  cudaGraphExec_t executable = nullptr;
  succeed(cudaGraphInstantiateWithFlags(&executable, graph, 0), "instantiating a graph");
  return {executable, cudaGraphExecDestroy};
}

class CudaDevice final : public Device {
 public:
  CudaDevice() {
    int device = 0;
    succeed(cudaGetDevice(&device), "finding the current GPU");
    succeed(cudaGetDeviceProperties(&properties_, device), "reading the GPU's properties");
  }

  [[nodiscard]] std::string name() const override { return properties_.name; }
  [[nodiscard]] void* stream() const override { return stream_.get(); }
  [[nodiscard]] size_t free_bytes() const override {
    size_t free = 0;
    size_t total = 0;
    succeed(cudaMemGetInfo(&free, &total), "asking for the free memory");
    return free;
  }
  [[nodiscard]] size_t cold_distance() const override { return kColdCacheMultiple * properties_.l2CacheSize; }

  Memory allocate(size_t bytes) override { return allocate_on_gpu(bytes); }

  void copy(void* to, const void* from, size_t bytes) override {
    succeed(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_.get()), "copying");
    succeed(cudaStreamSynchronize(stream_.get()), "copying");
  }

  void fill(std::span<uint8_t> data, const Palette& palette, uint64_t seed) override {
    copy(palette_.get(), palette.data(), sizeof palette);
    succeed(
        launch_fill(data.data(), data.size() / 16, reinterpret_cast<uint32_t*>(palette_.get()), seed, stream_.get()),
        "filling memory");
  }

  std::vector<double> time(Repeats repeats, const std::function<void(int)>& call) override {
    call(0);  // loads the kernels outside the capture
    const auto graph = capture(stream_.get(), repeats.calls, call);
    std::vector<Owned<cudaEvent_t>> ends;
    for (int replay = 0; replay <= repeats.replays; ++replay) ends.push_back(new_event());
    // The first replay warms up, and keeps the GPU busy while the others are queued behind it.
    for (const auto& end : ends) {
      succeed(cudaGraphLaunch(graph.get(), stream_.get()), "launching a graph");
      succeed(cudaEventRecord(end.get(), stream_.get()), "recording an event");
    }
    succeed(cudaStreamSynchronize(stream_.get()), "running a graph");
    std::vector<double> times;
    for (int replay = 0; replay < repeats.replays; ++replay) {
      float milliseconds = 0;
      succeed(cudaEventElapsedTime(&milliseconds, ends[replay].get(), ends[replay + 1].get()), "reading a timer");
      times.push_back(1e3 * milliseconds / repeats.calls);
    }
    return times;
  }

  [[nodiscard]] int read_shapes() const override { return read_shape_count(); }
  void read(std::span<const uint8_t> data, int shape, bool overlap) override {
    const ReadLaunch launch{shape, properties_.multiProcessorCount, overlap && properties_.major >= 9, stream_.get()};
    succeed(launch_read(data.data(), data.size() / 16, reinterpret_cast<uint32_t*>(sink_.get()), launch),
            "launching a read");
  }

 private:
  Owned<cudaStream_t> stream_ = new_stream();
  Memory palette_ = allocate_on_gpu(sizeof(Palette));
  Memory sink_ = allocate_on_gpu(sizeof(uint32_t));
  cudaDeviceProp properties_{};
};

}  // namespace

std::unique_ptr<Device> open_cuda() { return std::make_unique<CudaDevice>(); }

}  // namespace wd::measure
