#include "bench/packed_projection.h"

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <fstream>
#include <numbers>

#include "bench/succeed.h"

namespace wd::bench {
namespace {

constexpr size_t kWeightBytes = sizeof(uint16_t);
constexpr size_t kSmallestSampleBytes = 64;
constexpr size_t kLargestSampleBytes = size_t{1} << 30;

measure::Memory repeated(measure::Device& device, const Sample& sample, size_t first, size_t weights) {
  measure::Memory memory = device.allocate(weights * kWeightBytes);
  const size_t period = std::min(weights, sample.size());
  Sample rotated(period);
  for (size_t i = 0; i < period; ++i) rotated[i] = sample[(first + i) % sample.size()];
  device.copy(memory.get(), rotated.data(), period * kWeightBytes);
  for (size_t done = period; done < weights; done *= 2) {
    device.copy(memory.get() + done * kWeightBytes, memory.get(), std::min(done, weights - done) * kWeightBytes);
  }
  return memory;
}

}  // namespace

// By Box and Muller's method: the number of exceptions follows from the tails, which Random::bell() lacks.
Sample gaussian_sample(size_t weights, float deviation, uint64_t seed) {
  measure::Random random(seed);
  Sample sample(weights);
  for (uint16_t& weight : sample) {
    const double radius = std::sqrt(-2 * std::log(1 - random.uniform()));
    weight = float_to_bf16(deviation * static_cast<float>(radius * std::cos(2 * std::numbers::pi * random.uniform())));
  }
  return sample;
}

Sample read_sample(const std::string& path) {
  std::error_code error;
  const size_t bytes = std::filesystem::file_size(path, error);
  require(!error, "--weights is '{}': {}", path, error.message());
  require(bytes >= kSmallestSampleBytes && bytes <= kLargestSampleBytes && bytes % kWeightBytes == 0,
          "--weights has {} bytes; it takes an even number from {} to {}", bytes, kSmallestSampleBytes,
          kLargestSampleBytes);
  Sample sample(bytes / kWeightBytes);
  std::ifstream file(path, std::ios::binary);
  file.read(reinterpret_cast<char*>(sample.data()), static_cast<std::streamsize>(bytes));
  require(file.good(), "--weights is '{}', which cannot be read", path);
  return sample;
}

PackedProjection::PackedProjection(measure::Device& device, const wd_matrices& matrices, const Sample& sample,
                                   size_t first_row, std::span<const wd_projection> layers) {
  const size_t columns = matrices.columns;
  const measure::Memory weights =
      repeated(device, sample, first_row * columns, (matrices.rows + matrices.num_experts - 1) * columns);
  const wd_dense source{sizeof source, weights.get(), static_cast<int64_t>(columns * kWeightBytes), 0};
  wd_context context{};
  context.size = sizeof context;
  context.stream = device.stream();
  context.device = context.stream == nullptr ? WD_DEVICE_CPU : WD_DEVICE_CUDA;
  wd_packing packing{};
  packing.size = sizeof packing;
  succeed(wd_measure_packing(&context, &matrices, &source, &packing));

  host_list_.resize(packing.exception_list_bytes);
  if (list_bytes() != 0) lists_ = device.allocate(layers.size() * round_up(list_bytes(), measure::kMemoryAlignment));
  for (size_t layer = 0; layer < layers.size(); ++layer) {
    wd_projection target = layers[layer];
    bind_list(layer, target);
    succeed(wd_pack(&context, &matrices, &source, &target));
  }
  if (list_bytes() != 0) device.copy(host_list_.data(), lists_.get(), list_bytes());
}

void PackedProjection::bind_list(size_t layer, wd_projection& projection) const {
  projection.exception_list = lists_.get() + layer * round_up(list_bytes(), measure::kMemoryAlignment);
  projection.exception_list_bytes = static_cast<int64_t>(list_bytes());
}

void PackedProjection::bind_host_list(wd_projection& projection) const {
  projection.exception_list = host_list_.data();
  projection.exception_list_bytes = static_cast<int64_t>(list_bytes());
}

}  // namespace wd::bench
