// Replays a recording in a process that holds none of the candidate's host code. The recording is not trusted.
#include <algorithm>
#include <functional>
#include <map>
#include <utility>

#include "forge/runner/backend.h"
#include "forge/runner/cuda/recording.h"

namespace wd::forge {
namespace {

// The others could keep lines in L2, or name an event of the recorded process.
bool is_harmless(const CUlaunchAttribute& attribute) {
  constexpr std::array kHarmless = {CU_LAUNCH_ATTRIBUTE_COOPERATIVE,
                                    CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION,
                                    CU_LAUNCH_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE,
                                    CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                                    CU_LAUNCH_ATTRIBUTE_PRIORITY,
                                    CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN};
  return std::ranges::find(kHarmless, attribute.id) != kHarmless.end();
}

// CUPTI does not time the kernels that a kernel launches.
bool launches_from_device(const std::string& cubin) {
  constexpr std::array<std::string_view, 4> kCalls = {"cudaCDP", "cudaLaunchDevice", "cudaGraphLaunch", "syscall_cnp"};
  return std::ranges::any_of(kCalls, [&](std::string_view call) { return cubin.find(call) != std::string::npos; });
}

class DriverReplay final : public Replay {
 public:
  explicit DriverReplay(std::string_view bytes) {
    Archive<true>{bytes}(recording_);
    for (const std::string& cubin : recording_.modules) {
      if (launches_from_device(cubin)) throw std::runtime_error("its kernels launch kernels");
      CUmodule module = nullptr;
      WD_DRIVER(cuModuleLoadData, &module, cubin.c_str());
      releases_.emplace_back([module] { WD_TRY_DRIVER(cuModuleUnload, module); });
      modules_.push_back(module);
    }
    for (const Buffer& buffer : recording_.buffers)
      places_.push_back({locate(buffer), allocate(buffer.content.size())});
  }

  ~DriverReplay() override {
    for (const auto& release : releases_) release();
  }

  void rewind(char* arena) override {
    if (std::exchange(arena_, device_pointer(arena)) == 0) bind();
    for (std::size_t i = 0; i < places_.size(); ++i) {
      const Buffer& buffer = recording_.buffers[i];
      if (buffer.content.empty()) {
        WD_DRIVER(cuMemsetD8, places_[i].live, 0, buffer.extent.bytes);
      } else {
        WD_DRIVER(cuMemcpyDtoD, places_[i].live, places_[i].saved, buffer.content.size());
      }
    }
  }

  void launch(std::span<const void*> results) override {
    // The legacy stream holds the lead and the flush.
    await_all();
    for (const auto& action : actions_) action();
    for (std::size_t i = 0; i < results.size(); ++i)
      results[i] = reinterpret_cast<const void*>(recording_.results.at(i));
  }

  [[nodiscard]] std::size_t steps() const override { return actions_.size(); }

  [[nodiscard]] std::string usage() const override {
    return "up to " + std::to_string(registers_) + " registers and " + std::to_string(local_bytes_) +
           " bytes of local memory a thread";
  }

 private:
  struct Place {
    CUdeviceptr live;
    CUdeviceptr saved;
  };

  CUdeviceptr allocate(std::size_t bytes) {
    CUdeviceptr address = 0;
    if (bytes == 0) return address;
    WD_DRIVER(cuMemAlloc, &address, bytes);
    releases_.emplace_back([address] { WD_TRY_DRIVER(cuMemFree, address); });
    return address;
  }

  CUdeviceptr locate(const Buffer& buffer) {
    CUdeviceptr address = 0;
    std::size_t bytes = buffer.extent.bytes;
    if (buffer.variable.empty()) {
      address = allocate(bytes);
    } else {
      WD_DRIVER(cuModuleGetGlobal, &address, &bytes, modules_.at(buffer.module), buffer.variable.c_str());
    }
    if (bytes != buffer.extent.bytes || buffer.content.size() > bytes)
      throw std::runtime_error("a buffer's sizes differ");
    return address;
  }

  // Where a recorded address lies in this process; 0 if it is in no buffer.
  [[nodiscard]] CUdeviceptr moved(std::uint64_t address) const {
    if (recording_.arena.holds(address)) return arena_ + (address - recording_.arena.address);
    for (std::size_t i = 0; i < places_.size(); ++i) {
      const Extent& extent = recording_.buffers[i].extent;
      if (extent.holds(address)) return places_[i].live + (address - extent.address);
    }
    return 0;
  }

  void move_pointers(std::string& bytes) const {
    constexpr int kAddressBits = 48;
    for_each_word(bytes, [&](std::uint64_t& word) {
      const CUdeviceptr address = word >> 32 != 0 && word >> kAddressBits == 0 ? moved(word) : 0;
      if (address != 0) word = address;
    });
  }

  // Needs the arena's address.
  void bind() {
    for (std::size_t i = 0; i < places_.size(); ++i) {
      std::string& content = recording_.buffers[i].content;
      move_pointers(content);
      if (!content.empty()) WD_DRIVER(cuMemcpyHtoD, places_[i].saved, content.data(), content.size());
    }
    for (Step& step : recording_.steps) {
      move_pointers(step.data);
      actions_.push_back(action_for(step, stream_for(step)));
    }
    for (std::uint64_t& result : recording_.results) result = moved(result);
  }

  CUstream stream_for(const Step& step) {
    CUstream& stream = streams_[step.stream];
    if (stream != nullptr || step.stream == 0) return stream;
    WD_DRIVER(cuStreamCreate, &stream, step.stream_flags & CU_STREAM_NON_BLOCKING);
    releases_.emplace_back([stream] { WD_TRY_DRIVER(cuStreamDestroy, stream); });
    return stream;
  }

  CUevent event_for(std::uint64_t key) {
    CUevent& event = events_[key];
    if (event != nullptr) return event;
    WD_DRIVER(cuEventCreate, &event, CU_EVENT_DISABLE_TIMING);
    releases_.emplace_back([event] { WD_TRY_DRIVER(cuEventDestroy, event); });
    return event;
  }

  // Stands in for a wait on the host: each stream goes on only once all have come this far.
  void await_all() {
    for (const auto& [key, stream] : streams_) {
      for (const auto& other : streams_) {
        if (other.second == stream) continue;
        WD_DRIVER(cuEventRecord, event_for(0), stream);
        WD_DRIVER(cuStreamWaitEvent, other.second, event_for(0), 0);
      }
    }
  }

  std::function<void()> action_for(Step& step, CUstream stream) {
    const CUdeviceptr to = moved(step.to);
    switch (step.kind) {
      case Step::Kind::kLaunch:
        return launch_for(step, stream);
      case Step::Kind::kFill:
        return [&step, to, stream] {
          if (step.value_bytes == 1) WD_DRIVER(cuMemsetD8Async, to, step.from, step.count, stream);
          if (step.value_bytes == 2) WD_DRIVER(cuMemsetD16Async, to, step.from, step.count, stream);
          if (step.value_bytes == 4) WD_DRIVER(cuMemsetD32Async, to, step.from, step.count, stream);
        };
      case Step::Kind::kCopy:
        return [&step, to, from = moved(step.from), stream] {
          WD_DRIVER(cuMemcpyDtoDAsync, to, from, step.count, stream);
        };
      case Step::Kind::kUpload:
        return [&step, to, stream] { WD_DRIVER(cuMemcpyHtoDAsync, to, step.data.data(), step.data.size(), stream); };
      case Step::Kind::kRecordEvent:
        return [event = event_for(step.to), stream] { WD_DRIVER(cuEventRecord, event, stream); };
      case Step::Kind::kAwaitEvent:
        return [event = event_for(step.to), stream] { WD_DRIVER(cuStreamWaitEvent, stream, event, 0); };
      case Step::Kind::kAwaitAll:
        break;
    }
    return [this] { await_all(); };
  }

  std::function<void()> launch_for(Step& step, CUstream stream) {
    CUfunction function = nullptr;
    WD_DRIVER(cuModuleGetFunction, &function, modules_.at(step.module), step.kernel.c_str());
    const auto attribute = [&](CUfunction_attribute name) {
      int value = 0;
      WD_DRIVER(cuFuncGetAttribute, &value, name, function);
      return value;
    };
    registers_ = std::max(registers_, attribute(CU_FUNC_ATTRIBUTE_NUM_REGS));
    local_bytes_ = std::max(local_bytes_, attribute(CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES));
    if (std::cmp_greater(step.shared_bytes, attribute(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES))) {
      WD_DRIVER(cuFuncSetAttribute, function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, step.shared_bytes);
    }
    // Older cards refuse these.
    WD_TRY_DRIVER(cuFuncSetAttribute, function, CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, step.carveout);
    WD_TRY_DRIVER(cuFuncSetAttribute, function, CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1);
    std::vector<void*> parameters;
    for (const Extent& parameter : parameters_of(function)) {
      if (parameter.address + parameter.bytes > step.data.size()) throw std::runtime_error("a launch lacks parameters");
      parameters.push_back(&step.data[parameter.address]);
    }
    std::erase_if(step.attributes, std::not_fn(is_harmless));
    const CUlaunchConfig config = {step.grid[0],           step.grid[1],
                                   step.grid[2],           step.block[0],
                                   step.block[1],          step.block[2],
                                   step.shared_bytes,      stream,
                                   step.attributes.data(), static_cast<unsigned>(step.attributes.size())};
    return [=]() mutable { WD_DRIVER(cuLaunchKernelEx, &config, function, parameters.data(), nullptr); };
  }

  Recording recording_;
  std::vector<std::function<void()>> releases_;
  std::vector<CUmodule> modules_;
  std::vector<Place> places_;  // of each buffer
  CUdeviceptr arena_ = 0;
  std::map<std::uint64_t, CUstream> streams_ = {{0, nullptr}};
  std::map<std::uint64_t, CUevent> events_;
  std::vector<std::function<void()>> actions_;
  int registers_ = 0;
  int local_bytes_ = 0;
};

}  // namespace

std::unique_ptr<Replay> make_replay(std::string_view recording) { return std::make_unique<DriverReplay>(recording); }

}  // namespace wd::forge
