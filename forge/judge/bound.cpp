#include "forge/judge/bound.h"

#include <algorithm>

#include "forge/problem/expression.h"
#include "forge/system/text.h"

namespace wd::forge {
namespace {

// A CPU's rates are measured or estimated, and a busy host lowers them. What voids a time must be beyond any core.
constexpr double kCoreBytesPerSecond = 200e9;
constexpr double kCoreFlopsPerSecond = 8e12;

double seconds_for(double amount, double rate) { return rate > 0 ? amount / rate : 0; }

// A kernel may multiply in the narrowest type that the problem holds, even where the reference widens it first.
double operand_bytes(const Work& work, const Definition& definition, const DeviceFacts& device) {
  double bytes = work.operand_bytes;
  for (const TensorSpec& input : definition.inputs) {
    if (input.scalar || input.dtype == DType::kBool) continue;
    const bool has_fp4 = precision_bits(input.dtype) == 2 && device.compute_capability >= 100;
    bytes = std::min(bytes, has_fp4 ? 0.5 : bytes_of(input.dtype));
  }
  return bytes;
}

bool has_mask(const Definition& definition) {
  return std::ranges::any_of(definition.inputs, [](const TensorSpec& input) {
    return input.dtype == DType::kBool || contains(input.name, "mask");
  });
}

}  // namespace

Bound bound_of(const Work& work, const Problem& problem, const Workload& workload, const DeviceFacts& device) {
  const Rules& rules = problem.rules;
  const bool dense = work.dense && !has_mask(problem.definition);
  double bytes = work.bytes_read + work.bytes_written;
  double least_bytes = dense ? bytes : work.bytes_written;
  if (!rules.bytes.empty()) bytes = least_bytes = evaluate(rules.bytes, workload.axes);
  double flops = work.flops;
  double least_flops = dense ? work.unavoidable_flops : 0;
  if (!rules.flops.empty()) flops = least_flops = evaluate(rules.flops, workload.axes);

  const double memory = seconds_for(bytes, device.bytes_per_second);
  if (device.target.device == Device::kCpu) {
    // All of the output may still be in the caches when the call ends.
    least_bytes -= work.bytes_written;
    const double floor = std::max(least_bytes / kCoreBytesPerSecond, least_flops / kCoreFlopsPerSecond) / device.cores;
    const double matrix = seconds_for(flops, device.flops_per_second);
    return {std::max({floor, memory, matrix}), floor, bytes, flops, memory, matrix};
  }
  least_bytes -= std::min(work.bytes_written, device.cache_bytes);
  // Tensor cores double their rate as the type halves. Float32 counts at TF32's rate.
  const double rate = device.flops_per_second * 2 / operand_bytes(work, problem.definition, device);
  const double highest_rate = std::max(rate, device.flops_per_second * (rules.allow_lower_precision ? 2 : 1));
  const double floor =
      std::max(seconds_for(least_bytes, device.bytes_per_second), seconds_for(least_flops, highest_rate));
  const double matrix = seconds_for(flops, rate);
  return {std::max(memory, matrix), floor, bytes, flops, memory, matrix};
}

}  // namespace wd::forge
