#include "forge/runner/backend.h"

#include <algorithm>
#include <array>
#include <set>

#include "forge/runner/cuda/activity.h"
#include "forge/runner/cuda/library.h"
#include "forge/system/channel.h"

namespace wd::forge {
namespace {

constexpr std::size_t kMostKernelNames = 32;

// Keeps the stream busy for so many nanoseconds, and notes the longest step of the clock. The driver compiles it, so
// it serves any card.
constexpr const char* kLeadKernel = "warpforge_lead";
constexpr const char* kLeadPtx = R"(.version 7.0
.target sm_70
.address_size 64
.visible .global .u64 longest_step;
.visible .entry warpforge_lead(.param .u64 nanoseconds) {
  .reg .u64 end, now, before, step, longest;
  .reg .pred early;
  ld.param.u64 end, [nanoseconds];
  mov.u64 now, %globaltimer;
  add.u64 end, end, now;
  mov.u64 longest, 0;
again:
  mov.u64 before, now;
  mov.u64 now, %globaltimer;
  sub.u64 step, now, before;
  max.s64 longest, longest, step;
  setp.lt.u64 early, now, end;
  @early bra again;
  st.global.u64 [longest_step], longest;
  ret;
})";

CUmodule lead_module() {
  static auto* const module = [] {
    CUmodule loaded = nullptr;
    WD_DRIVER(cuModuleLoadData, &loaded, kLeadPtx);
    return loaded;
  }();
  return module;
}

void launch_lead(double seconds) {
  CUfunction lead = nullptr;
  WD_DRIVER(cuModuleGetFunction, &lead, lead_module(), kLeadKernel);
  auto nanoseconds = static_cast<std::uint64_t>(seconds * 1e9);
  std::array<void*, 1> parameters = {&nanoseconds};
  WD_DRIVER(cuLaunchKernel, lead, 1, 1, 1, 1, 1, 1, 0, nullptr, parameters.data(), nullptr);
}

CUdevice first_device() {
  CUdevice device = 0;
  WD_DRIVER(cuInit, 0);
  WD_DRIVER(cuDeviceGet, &device, 0);
  return device;
}

int attribute(CUdevice_attribute name) {
  int value = 0;
  WD_DRIVER(cuDeviceGetAttribute, &value, name, first_device());
  return value;
}

template <class Value, class Member>
void erase_first(std::vector<Activity>& activities, const Value& value, Member member) {
  const auto found = std::ranges::find(activities, value, member);
  if (found != activities.end()) activities.erase(found);
}

class CudaBackend final : public Backend {
 public:
  CudaBackend() : flush_bytes_(std::size_t{2} * attribute(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)) {
    recording_ = start_recording();
    WD_DRIVER(cuDevicePrimaryCtxRetain, &context_, first_device());
    WD_DRIVER(cuCtxSetCurrent, context_);
    WD_DRIVER(cuMemAlloc, &flush_buffer_, flush_bytes_);
    lead_module();
    shareable_.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    shareable_.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
    shareable_.location = {CU_MEM_LOCATION_TYPE_DEVICE, {first_device()}};
    WD_DRIVER(cuMemGetAllocationGranularity, &page_bytes_, &shareable_, CU_MEM_ALLOC_GRANULARITY_RECOMMENDED);
  }

  Descriptor create_arena(std::size_t bytes) override {
    CUmemGenericAllocationHandle memory = 0;
    WD_DRIVER(cuMemCreate, &memory, whole_pages(bytes), &shareable_, 0);
    int fd = -1;
    WD_DRIVER(cuMemExportToShareableHandle, &fd, memory, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
    if (created_ != 0) WD_DRIVER(cuMemRelease, created_);
    created_ = memory;
    return Descriptor(fd);
  }

  char* map_arena(int fd, std::size_t bytes) override {
    if (arena_bytes_ != 0) {
      synchronise();
      WD_DRIVER(cuMemUnmap, arena_, arena_bytes_);
      WD_DRIVER(cuMemAddressFree, arena_, std::exchange(arena_bytes_, 0));
    }
    CUmemGenericAllocationHandle memory = std::exchange(created_, 0);
    if (memory == 0) {
      void* handle = reinterpret_cast<void*>(static_cast<std::intptr_t>(fd));  // NOLINT(performance-no-int-to-ptr)
      WD_DRIVER(cuMemImportFromShareableHandle, &memory, handle, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    }
    WD_DRIVER(cuMemAddressReserve, &arena_, whole_pages(bytes), 0, 0, 0);
    WD_DRIVER(cuMemMap, arena_, whole_pages(bytes), 0, memory, 0);
    arena_bytes_ = whole_pages(bytes);
    WD_DRIVER(cuMemRelease, memory);
    const CUmemAccessDesc access = {shareable_.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    WD_DRIVER(cuMemSetAccess, arena_, arena_bytes_, &access, 1);
    return reinterpret_cast<char*>(arena_);  // NOLINT(performance-no-int-to-ptr)
  }

  void copy(void* to, const void* from, std::size_t bytes) override {
    WD_DRIVER(cuMemcpy, device_pointer(to), device_pointer(from), bytes);
    synchronise();
  }

  void settle() override {
    synchronise();
    // Persisting lines would survive the flush. Cards without them refuse this call.
    WD_TRY_DRIVER(cuCtxResetPersistingL2Cache);
    if (recording_) take_activities();
  }

  // The first flush is for streams that do not wait for this one. The lead lets the host queue a whole call, or the
  // gaps between its kernels would measure how fast a thread wakes. The call then follows a flush, as in NVIDIA's
  // evaluator.
  void start(double lead_seconds) override {
    led_ = lead_seconds > 0;
    if (led_) {
      flush();
      synchronise();
    }
    if (led_ && recording_) {
      launch_lead(lead_seconds);
      flush();
    }
    start_ = Clock::now();
  }

  Timing stop() override {
    synchronise();
    Timing by_host = {seconds_since(start_), false, ""};
    if (!recording_) return by_host;
    std::vector<Activity> activities = take_activities();
    std::ranges::sort(activities, {}, &Activity::start_ns);
    if (led_) {
      erase_first(activities, flush_bytes_, &Activity::memset_bytes);
      erase_first(activities, kLeadKernel, &Activity::kernel);
      erase_first(activities, flush_bytes_, &Activity::memset_bytes);
    }
    const auto is_unfinished = [](const Activity& one) { return one.start_ns == 0 || one.end_ns < one.start_ns; };
    if (activities.empty() || std::ranges::any_of(activities, is_unfinished)) return by_host;
    return span_of(activities);
  }

 private:
  static Timing span_of(const std::vector<Activity>& activities) {
    const std::uint64_t end_ns = std::ranges::max(activities, {}, &Activity::end_ns).end_ns;
    Timing timing = {static_cast<double>(end_ns - activities.front().start_ns) * 1e-9, true, ""};
    std::set<std::string> seen = {""};
    for (const Activity& activity : activities) {
      if (seen.size() <= kMostKernelNames && seen.insert(activity.kernel).second) {
        timing.kernels += activity.kernel.substr(0, 400) + "\n";
      }
    }
    return timing;
  }

  void flush() const { WD_DRIVER(cuMemsetD8Async, flush_buffer_, 0, flush_bytes_, nullptr); }

  void synchronise() {
    WD_DRIVER(cuCtxSetCurrent, context_);
    WD_DRIVER(cuCtxSynchronize);
  }

  [[nodiscard]] std::size_t whole_pages(std::size_t bytes) const {
    return (bytes + page_bytes_ - 1) / page_bytes_ * page_bytes_;
  }

  std::size_t flush_bytes_;
  CUdeviceptr flush_buffer_ = 0;
  bool led_ = false;
  bool recording_ = false;
  CUcontext context_ = nullptr;
  CUmemAllocationProp shareable_ = {};
  std::size_t page_bytes_ = 0;
  CUmemGenericAllocationHandle created_ = 0;  // by this process, and not yet mapped
  CUdeviceptr arena_ = 0;
  std::size_t arena_bytes_ = 0;
  Clock::time_point start_;
};

}  // namespace

void* driver() {
  static void* const library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_GLOBAL);
  if (library == nullptr) throw std::runtime_error("NVIDIA's driver (libcuda.so.1) is not installed");
  return library;
}

void check(CUresult result, const char* call) {
  if (result == CUDA_SUCCESS) return;
  const char* text = nullptr;
  WD_TRY_DRIVER(cuGetErrorString, result, &text);
  throw std::runtime_error(std::string("CUDA: ") + (text != nullptr ? text : "unknown error") + " (at " + call + ")");
}

std::unique_ptr<Backend> make_cuda_backend() { return std::make_unique<CudaBackend>(); }

double longest_preemption(double seconds) {
  launch_lead(seconds);
  CUdeviceptr address = 0;
  std::uint64_t nanoseconds = 0;
  WD_DRIVER(cuModuleGetGlobal, &address, nullptr, lead_module(), "longest_step");
  WD_DRIVER(cuMemcpyDtoH, &nanoseconds, address, sizeof nanoseconds);
  return static_cast<double>(nanoseconds) * 1e-9;
}

std::string describe_gpu() {
  std::array<char, 256> name{};
  WD_DRIVER(cuDeviceGetName, name.data(), name.size(), first_device());
  std::string json = R"({"name": ")" + std::string(name.data()) + '"';
  const auto add = [&](const std::string& key, CUdevice_attribute value) {
    json += ", \"" + key + "\": " + std::to_string(attribute(value));
  };
  add("major", CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
  add("minor", CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  add("multiprocessors", CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  add("clock_khz", CU_DEVICE_ATTRIBUTE_CLOCK_RATE);
  add("memory_clock_khz", CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE);
  add("memory_bus_bits", CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH);
  add("l2_bytes", CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE);
  return json + "}";
}

// NVML's header is not in every toolkit, so its three functions are declared here. Each returns 0 for success.
int gpu_clock_mhz() {
  constexpr int kMultiprocessorClock = 1;
  static void* const nvml = dlopen("libnvidia-ml.so.1", RTLD_NOW);
  static const bool ready = nvml != nullptr && find_function<int()>(nvml, "nvmlInit_v2")() == 0;
  if (!ready) return 0;
  std::array<char, 32> bus{};
  WD_DRIVER(cuDeviceGetPCIBusId, bus.data(), bus.size(), first_device());
  void* device = nullptr;
  unsigned mhz = 0;
  if (find_function<int(const char*, void**)>(nvml, "nvmlDeviceGetHandleByPciBusId_v2")(bus.data(), &device) == 0) {
    find_function<int(void*, int, unsigned*)>(nvml, "nvmlDeviceGetClockInfo")(device, kMultiprocessorClock, &mhz);
  }
  return static_cast<int>(mhz);
}

}  // namespace wd::forge
