// The tensors of one stored matrix, and how their values make its weights.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/declared.h"
#include "checkpoint/repack.h"
#include "checkpoint/view.h"

namespace wd::checkpoint {

// In the order of wd_projection's arrays.
enum Role : uint8_t { kWeights, kScales, kZeroPoints, kGlobalScales, kBias, kRoles };
constexpr std::array<const char*, kRoles> kRoleNames = {"weights", "scales", "zero_points", "global_scales", "bias"};

// A view, and how to bring it to the library's layout.
struct Piece {
  View view;
  Dtype read_as = Dtype::kOther;
  Repack repack = nullptr;

  [[nodiscard]] int64_t bytes() const { return view.rows * view.columns * bytes_of(read_as); }

  void read(void* to) const {
    read_view(view, read_as, to);
    if (repack != nullptr) repack(to, view.rows, view.columns);
  }

  // As 32-bit words, rounded up.
  [[nodiscard]] std::vector<uint32_t> words() const {
    std::vector<uint32_t> found(static_cast<size_t>(bytes() + 3) / sizeof(uint32_t));
    read(found.data());
    return found;
  }
};

// kPacked is unsigned integers, end to end along a row from the low bits up. Their zero points run so down a column.
enum class Code : uint8_t { kFloat, kE4M3, kE5M2, kE2M1, kInt8, kPacked };

struct StoredMatrix {
  std::string name;
  int64_t rows = 0;
  int64_t columns = 0;
  Code code = Code::kFloat;
  int bits = 16;
  ScaleBlock block;
  std::array<std::optional<Piece>, kRoles> pieces;
  std::optional<Piece> group_index;  // each column's scale, where that is not its own block's
  bool zero_points_less_one = false;

  Quantization quantization;  // meaningless if there is an obstacle
  std::string obstacle;       // if not empty, what no kernel takes
};

// The `index`th value of `bits` bits, in words that are `stride` apart.
inline uint32_t field_at(const uint32_t* words, int64_t stride, int bits, int64_t index) {
  const int64_t word = index * bits / 32;
  const auto shift = static_cast<int>(index * bits % 32);
  uint32_t value = words[word * stride] >> shift;
  if (shift + bits > 32) value |= words[(word + 1) * stride] << (32 - shift);
  return value & ((1U << bits) - 1);
}

}  // namespace wd::checkpoint
