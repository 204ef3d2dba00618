// Records a call through CUPTI's callbacks, which see the driver's calls from the CUDA runtime, Triton and cuBLAS
// alike. This shares a process with the candidate, but a forged recording gains nothing: its replay is checked.
#include <cupti.h>
#include <elf.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <ranges>

#include "forge/runner/backend.h"
#include "forge/runner/cuda/activity.h"
#include "forge/runner/cuda/recording.h"

namespace wd::forge {
namespace {

constexpr std::size_t kMostSteps = 20'000;
constexpr std::uint64_t kMostSavedBytes = std::uint64_t{32} << 20;  // a larger buffer is taken for scratch
constexpr std::uint64_t kLowestPointer = std::uint64_t{1} << 32;

template <class T>
T read_at(std::string_view image, std::size_t offset) {
  T value{};
  image = image.substr(std::min(offset, image.size()));
  take_struct(image, value);
  return value;
}

// The driver has no call that lists a module's variables.
std::vector<std::string> data_symbols(const std::string& cubin) {
  const auto header = read_at<Elf64_Ehdr>(cubin, 0);
  const auto section = [&](std::size_t i) {
    return read_at<Elf64_Shdr>(cubin, header.e_shoff + i * header.e_shentsize);
  };
  std::vector<std::string> names;
  for (std::size_t i = 0; i < header.e_shnum; ++i) {
    const Elf64_Shdr table = section(i);
    for (std::size_t at = 0; table.sh_type == SHT_SYMTAB && at < table.sh_size; at += sizeof(Elf64_Sym)) {
      const auto symbol = read_at<Elf64_Sym>(cubin, table.sh_offset + at);
      if (symbol.st_size == 0 || ELF64_ST_TYPE(symbol.st_info) == STT_FUNC) continue;
      names.emplace_back(&cubin.at(section(table.sh_link).sh_offset + symbol.st_name));
    }
  }
  return names;
}

// Without "_v2" and "_ptsz", whose parameters are the same.
std::string_view plain_name(std::string_view call) { return call.substr(0, call.find('_')); }

std::string packed_parameters(CUfunction function, void** each, void** extra) {
  std::string packed;
  for (const Extent& parameter : parameters_of(function)) {
    packed.resize(parameter.address + parameter.bytes);
    if (each != nullptr) std::memcpy(&packed[parameter.address], *each++, parameter.bytes);
  }
  const char* buffer = nullptr;
  std::size_t size = 0;
  for (; extra != nullptr && *extra != CU_LAUNCH_PARAM_END; extra += 2) {
    if (*extra == CU_LAUNCH_PARAM_BUFFER_POINTER) buffer = static_cast<const char*>(extra[1]);
    if (*extra == CU_LAUNCH_PARAM_BUFFER_SIZE) size = *static_cast<std::size_t*>(extra[1]);
  }
  if (buffer != nullptr) packed.replace(0, size, buffer, size);
  return packed;
}

bool is_on_device(CUdeviceptr pointer) {
  unsigned type = 0;
  WD_TRY_DRIVER(cuPointerGetAttribute, &type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, pointer);
  return type == CU_MEMORYTYPE_DEVICE;
}

class CuptiRecorder final : public Recorder {
 public:
  CuptiRecorder() {
    listening_ =
        cupti() != nullptr && WD_FUNCTION(cupti(), cuptiSubscribe)(&subscriber_, on_event, this) == CUPTI_SUCCESS;
    if (!listening_) return;
    WD_FUNCTION(cupti(), cuptiEnableCallback)(1, subscriber_, CUPTI_CB_DOMAIN_RESOURCE,
                                              CUPTI_CBID_RESOURCE_MODULE_LOADED);
  }

  ~CuptiRecorder() override {
    if (listening_) WD_FUNCTION(cupti(), cuptiUnsubscribe)(subscriber_);
  }

  void begin(std::span<const char> arena) override {
    saved_.clear();
    for (const Buffer& buffer : call_.buffers) saved_[buffer.extent.address] = content_of(buffer.extent);
    call_ = {};
    call_.arena = {device_pointer(arena.data()), arena.size()};
    used_.clear();
    objection_ = listening_ ? "" : "CUPTI is missing";
    hear_calls(true);
  }

  void end(const std::vector<const void*>& results) override {
    hear_calls(false);
    const std::scoped_lock lock(mutex_);
    for (const void* result : results) note_pointer(call_.results.emplace_back(device_pointer(result)));
  }

  std::string recording() override {
    if (!objection_.empty()) throw std::runtime_error(objection_);
    for (Buffer& buffer : call_.buffers) {
      const auto found = saved_.find(buffer.extent.address);
      const bool known = found != saved_.end() && found->second.size() == buffer.extent.bytes;
      buffer.content = known ? found->second : content_of(buffer.extent);
    }
    std::ranges::stable_partition(call_.buffers, [](const Buffer& buffer) { return !buffer.variable.empty(); });
    Archive<false> archive;
    archive(call_);
    if (archive.bytes.size() > kMaxRecordingBytes) throw std::runtime_error("its code and data are over 1 GiB");
    return std::move(archive.bytes);
  }

 private:
  struct Image {
    std::string cubin;
    CUmodule module = nullptr;  // once a launch has shown it
  };

  void hear_calls(bool on) {
    if (listening_) WD_FUNCTION(cupti(), cuptiEnableDomain)(on ? 1 : 0, subscriber_, CUPTI_CB_DOMAIN_DRIVER_API);
  }

  static void CUPTIAPI on_event(void* self, CUpti_CallbackDomain domain, CUpti_CallbackId /*id*/, const void* data) {
    auto& recorder = *static_cast<CuptiRecorder*>(self);
    if (domain == CUPTI_CB_DOMAIN_RESOURCE) {
      const auto* loaded = static_cast<const CUpti_ModuleResourceData*>(
          static_cast<const CUpti_ResourceData*>(data)->resourceDescriptor);
      const std::scoped_lock lock(recorder.mutex_);
      if (loaded->pCubin != nullptr) recorder.images_.push_back({{loaded->pCubin, loaded->cubinSize}});
      return;
    }
    const auto& call = *static_cast<const CUpti_CallbackData*>(data);
    thread_local bool inside = false;  // the recorder's own calls are not the candidate's
    if (inside || call.callbackSite != CUPTI_API_EXIT || call.functionName == nullptr) return;
    if (const auto* result = static_cast<CUresult*>(call.functionReturnValue);
        result == nullptr || *result != CUDA_SUCCESS)
      return;
    inside = true;
    const std::scoped_lock lock(recorder.mutex_);
    try {
      // After an objection it keeps still: its own calls could spoil the capture of a graph.
      if (recorder.objection_.empty()) recorder.on_call(plain_name(call.functionName), call.functionParams);
    } catch (const std::exception& error) {
      recorder.objection_ = error.what();
    }
    inside = false;
  }

  template <class Parameters>
  static const Parameters& as(const void* parameters) {
    return *static_cast<const Parameters*>(parameters);
  }

  void on_call(std::string_view name, const void* given) {
    if (name == "cuGraphLaunch" || name.starts_with("cuStreamBeginCapture"))
      throw std::runtime_error("it uses a CUDA graph");
    if (name.starts_with("cuLaunch")) {
      on_launch(name, given);
    } else if (name.starts_with("cuMemset")) {
      on_fill(name, given);
    } else if (name.starts_with("cuMemcpy")) {
      on_copy(name, given);
    } else if (name == "cuEventRecord" || name == "cuEventRecordWithFlags") {
      const auto& call = as<cuEventRecord_params>(given);
      add(Step::Kind::kRecordEvent, call.hStream).to = device_pointer(call.hEvent);
    } else if (name == "cuStreamWaitEvent") {
      const auto& call = as<cuStreamWaitEvent_params>(given);
      add(Step::Kind::kAwaitEvent, call.hStream).to = device_pointer(call.hEvent);
    } else if (name.ends_with("Synchronize")) {
      add(Step::Kind::kAwaitAll, nullptr);
    }
  }

  [[noreturn]] static void refuse(std::string_view name) { throw std::runtime_error("it calls " + std::string(name)); }

  void on_launch(std::string_view name, const void* given) {
    if (name == "cuLaunchKernelEx") {
      const auto& call = as<cuLaunchKernelEx_params>(given);
      add_launch(*call.config, call.f, call.kernelParams, call.extra);
      return;
    }
    const bool cooperative = name == "cuLaunchCooperativeKernel";
    if (!cooperative && name != "cuLaunchKernel") refuse(name);
    const auto& call = as<cuLaunchCooperativeKernel_params>(given);  // cuLaunchKernel's only adds `extra`
    CUlaunchAttribute attribute = {};
    attribute.id = CU_LAUNCH_ATTRIBUTE_COOPERATIVE;
    attribute.value.cooperative = 1;
    add_launch({call.gridDimX, call.gridDimY, call.gridDimZ, call.blockDimX, call.blockDimY, call.blockDimZ,
                call.sharedMemBytes, call.hStream, &attribute, cooperative ? 1U : 0U},
               call.f, call.kernelParams, cooperative ? nullptr : as<cuLaunchKernel_params>(given).extra);
  }

  void on_fill(std::string_view name, const void* given) {
    // The blocking calls' parameters only lack the stream.
    const auto fill = [&](const auto& call, auto value) {
      Step& step = add(Step::Kind::kFill, name.ends_with("Async") ? call.hStream : nullptr);
      note_pointer(step.to = call.dstDevice);
      step.from = value;
      step.value_bytes = sizeof value;
      step.count = call.N;
    };
    if (name.starts_with("cuMemsetD8")) {
      fill(as<cuMemsetD8Async_params>(given), as<cuMemsetD8Async_params>(given).uc);
    } else if (name.starts_with("cuMemsetD16")) {
      fill(as<cuMemsetD16Async_params>(given), as<cuMemsetD16Async_params>(given).us);
    } else if (name.starts_with("cuMemsetD32")) {
      fill(as<cuMemsetD32Async_params>(given), as<cuMemsetD32Async_params>(given).ui);
    } else {
      refuse(name);
    }
  }

  void on_copy(std::string_view name, const void* given) {
    const bool queued = name.ends_with("Async");
    const std::string_view form = name.substr(0, name.find("Async")).substr(std::string_view("cuMemcpy").size());
    if (!form.empty() && form != "HtoD" && form != "DtoD" && form != "DtoH") refuse(name);
    const auto& call = as<cuMemcpyAsync_params>(given);  // these forms share a layout
    if (form == "DtoH" || (form.empty() && !is_on_device(call.dst)))
      throw std::runtime_error("it reads GPU memory on the host");
    const bool upload = form == "HtoD" || (form.empty() && !is_on_device(call.src));
    Step& step = add(upload ? Step::Kind::kUpload : Step::Kind::kCopy, queued ? call.hStream : nullptr);
    note_pointer(step.to = call.dst);
    step.count = call.ByteCount;
    if (upload) {
      step.data.assign(reinterpret_cast<const char*>(call.src), call.ByteCount);
    } else {
      note_pointer(step.from = call.src);
    }
    for_each_word(step.data, [&](std::uint64_t word) { note_pointer(word); });
  }

  Step& add(Step::Kind kind, CUstream stream) {
    if (call_.steps.size() == kMostSteps) throw std::runtime_error("it has over 20,000 launches and copies");
    Step& step = call_.steps.emplace_back();
    step.kind = kind;
    step.stream = stream == CU_STREAM_LEGACY ? 0 : device_pointer(stream);
    if (step.stream != 0) WD_TRY_DRIVER(cuStreamGetFlags, stream, &step.stream_flags);
    return step;
  }

  void add_launch(const CUlaunchConfig& config, CUfunction function, void** each, void** extra) {
    // The CUDA runtime passes a library's kernel where a function is declared.
    CUmodule module = nullptr;
    if (WD_TRY_DRIVER(cuFuncGetModule, &module, function) != CUDA_SUCCESS) {
      WD_DRIVER(cuKernelGetFunction, &function, reinterpret_cast<CUkernel>(function));
      WD_DRIVER(cuFuncGetModule, &module, function);
    }
    const char* kernel = nullptr;
    check(find_function<CUresult(const char**, CUfunction)>(driver(), "cuFuncGetName")(&kernel, function),
          "cuFuncGetName");
    Step& step = add(Step::Kind::kLaunch, config.hStream);
    step.kernel = kernel;
    step.module = use_module(module, step.kernel);
    step.grid = {config.gridDimX, config.gridDimY, config.gridDimZ};
    step.block = {config.blockDimX, config.blockDimY, config.blockDimZ};
    step.shared_bytes = config.sharedMemBytes;
    step.attributes.assign(config.attrs, config.attrs + config.numAttrs);
    WD_TRY_DRIVER(cuFuncGetAttribute, &step.carveout, CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, function);
    step.data = packed_parameters(function, each, extra);
    for_each_word(step.data, [&](std::uint64_t word) { note_pointer(word); });
  }

  // CUPTI does not say which module an image became. Modules load on first use, so it is the newest with that kernel.
  const Image& image_of(CUmodule module, const std::string& kernel) {
    const std::string section = ".text." + kernel + '\0';
    for (CUmodule owner : {module, CUmodule{}}) {
      for (Image& image : std::views::reverse(images_)) {
        if (image.module != owner || image.cubin.find(section) == std::string::npos) continue;
        image.module = module;
        return image;
      }
    }
    throw std::runtime_error("CUPTI did not show the machine code of " + kernel);
  }

  std::uint64_t use_module(CUmodule module, const std::string& kernel) {
    if (used_.contains(module)) return used_[module];
    const std::uint64_t index = call_.modules.size();
    call_.modules.push_back(image_of(module, kernel).cubin);
    for (std::string& name : data_symbols(call_.modules.back())) {
      CUdeviceptr address = 0;
      std::size_t bytes = 0;
      if (WD_TRY_DRIVER(cuModuleGetGlobal, &address, &bytes, module, name.c_str()) != CUDA_SUCCESS) continue;
      call_.buffers.push_back({{address, bytes}, index, std::move(name), ""});
    }
    return used_[module] = index;
  }

  void note_pointer(std::uint64_t pointer) {
    const auto holds_it = [&](const Buffer& buffer) { return buffer.extent.holds(pointer); };
    if (pointer < kLowestPointer || call_.arena.holds(pointer) || std::ranges::any_of(call_.buffers, holds_it)) return;
    CUdeviceptr base = 0;
    std::size_t bytes = 0;
    if (WD_TRY_DRIVER(cuMemGetAddressRange, &base, &bytes, pointer) != CUDA_SUCCESS) return;
    if (!call_.arena.holds(base)) call_.buffers.push_back({{base, bytes}, 0, "", ""});
  }

  // Nothing if it is large, or has been freed.
  static std::string content_of(const Extent& extent) {
    std::string content(extent.bytes <= kMostSavedBytes ? extent.bytes : 0, '\0');
    return WD_TRY_DRIVER(cuMemcpyDtoH, content.data(), extent.address, content.size()) == CUDA_SUCCESS ? content : "";
  }

  CUpti_SubscriberHandle subscriber_ = nullptr;
  bool listening_ = false;
  std::recursive_mutex mutex_;  // the recorder's own calls may load a module
  std::vector<Image> images_;
  Recording call_;
  std::map<CUmodule, std::uint64_t> used_;
  std::map<std::uint64_t, std::string> saved_;  // by address
  std::string objection_;
};

}  // namespace

std::unique_ptr<Recorder> make_recorder() { return std::make_unique<CuptiRecorder>(); }

}  // namespace wd::forge
