#include "forge/judge/device.h"

#include <map>
#include <mutex>

#include "base/cores.h"
#include "base/error.h"
#include "forge/judge/quiet.h"
#include "forge/judge/tools.h"
#include "forge/problem/json.h"
#include "forge/system/process.h"
#include "forge/system/text.h"
#include "measure/floor.h"

namespace wd::forge {
namespace {

// Dense 16-bit operations for each multiprocessor and cycle, from NVIDIA's architecture papers. A card that is not
// listed gets no compute bound, rather than a made-up one.
double tensor_flops_per_cycle(int compute_capability) {
  static const std::map<int, double> rates = {{80, 2048}, {86, 1024},  {87, 2048},  {89, 1024},
                                              {90, 4096}, {100, 8192}, {103, 8192}, {120, 1024}};
  const auto found = rates.find(compute_capability);
  return found == rates.end() ? 0 : found->second;
}

DeviceFacts gpu_facts(const std::string& gpu) {
  ProcessSpec spec;
  spec.argv = {runtime_dir() / "warpforge-runner", "describe"};
  if (!gpu.empty()) spec.environment["CUDA_VISIBLE_DEVICES"] = gpu;
  spec.timeout_seconds = 120;
  const ProcessResult result = run_process(spec);
  if (!result.ok())
    fail(ErrorKind::kDevice, "no usable GPU: {}", result.err.empty() ? result.describe() : trim(result.err));
  const Field card = Field::parse(result.out, "the GPU's description");
  DeviceFacts facts;
  facts.name = card["name"].text();
  facts.compute_capability = static_cast<int>(card["major"].count() * 10 + card["minor"].count());
  facts.target = {Device::kCuda,
                  fmt::format("sm_{}{}", facts.compute_capability, card["major"].count() >= 9 ? "a" : "")};
  facts.cores = static_cast<int>(card["multiprocessors"].count());
  facts.cache_bytes = card["l2_bytes"].number();
  facts.bytes_per_second = 2 * card["memory_clock_khz"].number() * 1e3 * card["memory_bus_bits"].number() / 8;
  facts.flops_per_second =
      facts.cores * card["clock_khz"].number() * 1e3 * tensor_flops_per_cycle(facts.compute_capability);
  return facts;
}

DeviceFacts cpu_facts() {
  DeviceFacts facts;
  facts.cores = usable_cores();
  const std::string model = cpu_info("model name");
  facts.name = fmt::format("{}, {} cores", model.empty() ? "CPU" : model, facts.cores);
  // Two fused multiply-add units of the widest vectors, at the reported clock.
  const std::string flags = cpu_info("flags");
  const int narrow_lanes = contains(flags, "avx2") ? 8 : 4;
  const int lanes = contains(flags, "avx512f") ? 16 : narrow_lanes;
  facts.flops_per_second = facts.cores * std::strtod(cpu_info("cpu MHz").c_str(), nullptr) * 1e6 * lanes * 2 * 2;
  return facts;
}

}  // namespace

double cpu_read_rate(QuietSpells& spells) {
  static const double rate = [&] {
    double measured = 0;
    while (!spells.attempt([&] { measured = measure::read_ceiling(*measure::open_cpu()); })) {
    }
    return measured;
  }();
  return rate;
}

std::string cpu_info(const std::string& field) {
  static const std::vector<std::string> lines = split(read_file("/proc/cpuinfo"), '\n');
  for (const std::string_view line : lines) {
    const std::size_t colon = line.find(':');
    if (trim(line.substr(0, colon)) == field) return std::string(trim(line.substr(colon + 1)));
  }
  return "";
}

const DeviceFacts& device_facts(Device device, const std::string& gpu) {
  static std::mutex mutex;
  static std::map<std::string, DeviceFacts> known;
  const std::scoped_lock lock(mutex);
  const std::string key = device == Device::kCpu ? "cpu" : "cuda:" + gpu;
  if (!known.contains(key)) known.emplace(key, device == Device::kCpu ? cpu_facts() : gpu_facts(gpu));
  return known.at(key);
}

Device resolve_device(const std::string& name) {
  require(name == "auto" || name == "cpu" || name == "cuda", "the device must be auto, cpu or cuda, not \"{}\"", name);
  if (name == "cpu") return Device::kCpu;
  try {
    device_facts(Device::kCuda);
    const Python& python = find_python();
    if (!python.cuda) {
      fail(ErrorKind::kUnsupported, "{} has a torch without CUDA: set WARPFORGE_PYTHON", python.executable.string());
    }
  } catch (const Error& error) {
    if (name == "cuda" || error.kind() != ErrorKind::kDevice) throw;
    return Device::kCpu;
  }
  return Device::kCuda;
}

}  // namespace wd::forge
