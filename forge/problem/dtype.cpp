#include "forge/problem/dtype.h"

#include <array>

namespace wd::forge {
namespace {

struct Facts {
  std::string_view name;
  int bytes;
  int precision_bits;
};

constexpr std::array<Facts, 14> kFacts = {{
    {"float64", 8, 53},
    {"float32", 4, 24},
    {"float16", 2, 11},
    {"bfloat16", 2, 8},
    {"float8_e4m3fn", 1, 4},
    {"float8_e5m2", 1, 3},
    {"float4_e2m1", 1, 2},
    {"float4_e2m1fn_x2", 1, 2},
    {"int64", 8, 0},
    {"int32", 4, 0},
    {"int16", 2, 0},
    {"int8", 1, 0},
    {"bool", 1, 0},
    {"uint8", 1, 0},
}};

const Facts& facts(DType dtype) { return kFacts.at(static_cast<std::size_t>(dtype)); }

}  // namespace

std::optional<DType> parse_dtype(std::string_view name) {
  for (std::size_t i = 0; i < kFacts.size(); ++i) {
    if (kFacts.at(i).name == name) return static_cast<DType>(i);
  }
  return std::nullopt;
}

std::string_view name_of(DType dtype) { return facts(dtype).name; }
int bytes_of(DType dtype) { return facts(dtype).bytes; }
int precision_bits(DType dtype) { return facts(dtype).precision_bits; }

}  // namespace wd::forge
