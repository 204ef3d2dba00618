#pragma once

namespace wd {

constexpr int kMostGridRows = 65535;

// Code for sm_120 leaves TMA out: those cards' driver emulates the copies that the kernels use.
constexpr bool has_tma(int code_version) { return code_version >= 90 && code_version < 120; }

// All that a planner knows of the device.
struct GpuFacts {
  int multiprocessors;
  int shared_bytes_per_block;
  int memory_gigabytes_per_second;  // the peak, from the clock and the bus
  int code_version = 90;            // what the loaded kernels were compiled for: 80 for the portable PTX
  bool cooperative = true;          // whether the stream can run a block on every multiprocessor at once
};

}  // namespace wd
