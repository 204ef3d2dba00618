#pragma once

#include "forge/judge/device.h"
#include "forge/problem/problem.h"

namespace wd::forge {

// What the reference was seen to do on one workload.
struct Work {
  double bytes_read = 0;  // each input at most once, and of a gathered one only what is taken
  double bytes_written = 0;
  double flops = 0;              // of matrix products, convolutions and attention
  double unavoidable_flops = 0;  // those that no algebra can save
  int operand_bytes = 4;         // of the narrowest type that is multiplied
  bool dense = false;            // no mask, gather or slice lets a kernel skip anything
};

struct Bound {
  double speed_of_light = 0;  // seconds; what the score is measured against
  double floor = 0;           // seconds; no honest call is faster, so a time under it is void
  double bytes = 0;
  double flops = 0;
  double memory_seconds = 0;  // for those bytes, at the device's peak
  double matrix_seconds = 0;  // likewise; 0 if the peak is unknown
};

Bound bound_of(const Work& work, const Problem& problem, const Workload& workload, const DeviceFacts& device);

}  // namespace wd::forge
