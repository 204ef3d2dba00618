#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace wd::forge {

// In the order of wf_dtype in runner/warpforge.h.
enum class DType : std::uint8_t {
  kFloat64,
  kFloat32,
  kFloat16,
  kBFloat16,
  kFloat8E4M3,
  kFloat8E5M2,
  kFloat4E2M1,
  kFloat4E2M1x2,
  kInt64,
  kInt32,
  kInt16,
  kInt8,
  kBool,
  kUInt8,
};

std::optional<DType> parse_dtype(std::string_view name);
std::string_view name_of(DType dtype);  // as in definition.json
int bytes_of(DType dtype);              // both 4-bit types are stored as one byte for a pair
int precision_bits(DType dtype);        // of the significand, hidden bit included; 0 for integers
inline bool is_float(DType dtype) { return precision_bits(dtype) > 0; }

}  // namespace wd::forge
