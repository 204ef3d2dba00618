#include "cuda/runtime/device.h"

#include <array>
#include <mutex>
#include <optional>

#include "base/error.h"
#include "cuda/runtime/check.h"

namespace wd::cuda {

namespace {

// 0 where none is installed.
int driver_version() {
  int version = 0;
  return cudaDriverGetVersion(&version) == cudaSuccess ? version : 0;
}

std::string cause_of(cudaError_t status) {
  if (status != cudaErrorInsufficientDriver) return cudaGetErrorString(status);
  const int driver = driver_version();
  if (driver == 0) return "no NVIDIA driver is installed";
  return fmt::format("the driver is for CUDA {}.{}, but this build needs one for CUDA {}.0 or later", driver / 1000,
                     driver % 1000 / 10, CUDART_VERSION / 1000);
}

}  // namespace

int current_device() {
  int device = 0;
  check(cudaGetDevice(&device), "finding the current GPU");
  return device;
}

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // reported here, so not left for the caller's next CUDA call
  fail(ErrorKind::kDevice, "CUDA failed while {}: {}", action, cause_of(status));
}

void require_on_device(const void* pointer, const char* owner, const char* name) {
  if (pointer == nullptr) return;
  cudaPointerAttributes attributes{};
  check(cudaPointerGetAttributes(&attributes, pointer), "checking a pointer");
  require(attributes.type != cudaMemoryTypeUnregistered, "{}.{} is host memory, but the device is CUDA", owner, name);
  if (attributes.type != cudaMemoryTypeDevice) return;
  const int device = current_device();
  require(attributes.device == device, "{}.{} is on GPU {}, but GPU {} is current", owner, name, attributes.device,
          device);
}

void require_on_device(const Matrix& matrix, const char* name) {
  require_on_device(matrix.weights.data, name, "weights");
  require_on_device(matrix.scales.data, name, "scales");
  require_on_device(matrix.zero_points.data, name, "zero_points");
  require_on_device(matrix.global_scales.data, name, "global_scales");
  require_on_device(matrix.bias.data, name, "bias");
  require_on_device(matrix.exceptions.records.data, name, "exceptions");
  require_on_device(matrix.exceptions.list, name, "exception_list");
}

bool capturing(const wd_context& context) {
  cudaStreamCaptureStatus status{};
  check(cudaStreamIsCapturing(static_cast<cudaStream_t>(context.stream), &status), "checking context.stream");
  return status != cudaStreamCaptureStatusNone;
}

int device_count() {
  int count = 0;
  if (cudaGetDeviceCount(&count) == cudaSuccess) return count;
  cudaGetLastError();
  return 0;
}

void require_device() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaSuccess) return;
  cudaGetLastError();
  const bool nothing_to_use = status == cudaErrorNoDevice || driver_version() == 0;
  fail(nothing_to_use ? ErrorKind::kUnsupported : ErrorKind::kDevice, "no GPU can be used: {}", cause_of(status));
}

namespace {

struct Card {
  std::array<char, sizeof cudaDeviceProp{}.name> name{};
  int memory_gigabytes_per_second = 0;
};

Card read_card(int device) {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, device), "reading the GPU's properties");
  int kilohertz = 0;
  check(cudaDeviceGetAttribute(&kilohertz, cudaDevAttrMemoryClockRate, device), "reading the GPU's properties");
  const int64_t bytes_per_cycle = 2 * properties.memoryBusWidth / 8;
  return {std::to_array(properties.name), static_cast<int>(kilohertz * bytes_per_cycle / 1'000'000)};
}

// Asking for a name or a clock takes far longer than a launch, so it is asked once.
const Card& known_card() {
  constexpr int kMostCards = 64;  // any further ones go without the tuning table, and count as having slow memory
  static constexpr Card kUnknown;
  static std::mutex mutex;
  static std::array<std::optional<Card>, kMostCards> cards;
  const int device = current_device();
  if (device >= kMostCards) return kUnknown;
  const std::scoped_lock lock(mutex);
  std::optional<Card>& card = cards.at(device);
  return card ? *card : card.emplace(read_card(device));
}

}  // namespace

std::string_view current_card() { return known_card().name.data(); }

int memory_gigabytes_per_second() { return known_card().memory_gigabytes_per_second; }

std::string device_name() {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, current_device()), "reading the GPU's properties");
  return properties.name;
}

void FreeOnDevice::operator()(uint8_t* data) const { cudaFree(data); }

DeviceMemory allocate(size_t bytes) {
  void* data = nullptr;
  check(cudaMalloc(&data, bytes), fmt::format("allocating {} bytes", bytes).c_str());
  return DeviceMemory(static_cast<uint8_t*>(data));
}

void copy(void* to, const void* from, size_t bytes) {
  if (bytes == 0) return;
  check(cudaMemcpy(to, from, bytes, cudaMemcpyDefault), "copying");
  check(cudaStreamSynchronize(nullptr), "copying");
}

}  // namespace wd::cuda
