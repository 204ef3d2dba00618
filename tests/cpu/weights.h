// Host tensors for the tests of this folder.
#pragma once

#include <gtest/gtest.h>
#include <warpdecode/quantize.h>

#include <cstdint>
#include <string>
#include <vector>

#include "ops/moe/validate.h"

namespace wd::cpu_test {

using Bytes = std::vector<uint8_t>;
using Bf16s = std::vector<uint16_t>;

template <class Struct>
Struct sized() {
  Struct value{};
  value.size = sizeof value;
  return value;
}

// Throws the library's message unless the status is WD_OK.
void succeed(wd_status status);

wd_context cpu_context(int threads = 0, const char* tuning = nullptr);
wd_dense dense_view(const Bf16s& values);

// Normal, with a size that changes every few values so that neighbouring blocks get different scales.
Bf16s random_bf16(size_t count, uint32_t seed, float deviation = 1);
Bf16s to_bf16(const std::vector<float>& values);

struct WeightsOptions {
  int group_size = 0;
  int scale_dtype = WD_DTYPE_DEFAULT;
  int shard_offset = 0;
  bool is_down = false;
};

// A projection that owns its tensors, sized exactly. They start as zeros, with global scales of 1.
struct Weights {
  Weights(wd_format format, int experts, int rows, int columns, const WeightsOptions& options = {});

  [[nodiscard]] size_t count() const;
  [[nodiscard]] wd_projection projection() const;
  [[nodiscard]] Matrix matrix() const;
  [[nodiscard]] std::vector<double> values() const;  // exact
  Weights& quantize(const Bf16s& source, int threads = 0);
  [[nodiscard]] Bf16s dequantize(const char* tuning = nullptr) const;

  wd_matrices shape;
  WeightsOptions chosen;
  Bytes codes;
  Bytes scales;
  Bytes zero_points;
  std::vector<float> global_scales;
};

// 256 rows, in which every byte stands at every place among the codes, and among the scales where each row has its own.
Weights every_code(wd_format format, int scale_dtype = WD_DTYPE_DEFAULT);

// The shards, groups and scale types that a format can have.
std::vector<WeightsOptions> variations(wd_format format);

// A suite that runs once for each format that wd_quantize makes. Packed BF16 is in tests/conformance.
class EachFormat : public testing::TestWithParam<wd_format> {};
std::vector<wd_format> format_ids();
std::string format_test_name(const testing::TestParamInfo<wd_format>& format);

}  // namespace wd::cpu_test
