#pragma once

#include <cstdint>
#include <string>

namespace wd::forge {

enum class Device : std::uint8_t { kCpu, kCuda };

// "cpu", "cuda", or "auto" for the GPU if there is one. Throws for "cuda" where there is none.
Device resolve_device(const std::string& name);

// What candidates are built for. It need not exist on this host.
struct Target {
  Device device = Device::kCpu;
  std::string arch;  // kCuda: "sm_90a"
};

struct DeviceFacts {
  Target target;
  std::string name;  // a trace's `hardware`
  double cache_bytes = 0;
  double bytes_per_second = 0;  // a GPU's by its clock and bus width; for the CPU's, see cpu_read_rate
  double flops_per_second = 0;  // dense, on the GPU in 16 bits and on the CPU in 32; 0 if unknown
  int compute_capability = 0;   // 90 for Hopper
  int cores = 0;
};

// Found once for each process. `gpu` stands in for CUDA_VISIBLE_DEVICES.
const DeviceFacts& device_facts(Device device, const std::string& gpu = "");

class QuietSpells;

// In bytes a second. Measured once for each process, on idle cores: load would loosen every bound.
double cpu_read_rate(QuietSpells& spells);

// A field of /proc/cpuinfo, or nothing.
std::string cpu_info(const std::string& field);

}  // namespace wd::forge
