// Works out a matrix's format from the names, types and shapes of its tensors.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/model.h"
#include "checkpoint/placement.h"
#include "checkpoint/repack.h"
#include "checkpoint/sources.h"

namespace wd::checkpoint {

// In the order of wd_projection's arrays.
enum Role : uint8_t { kWeights, kScales, kZeroPoints, kGlobalScales, kBias, kRoles };
constexpr std::array<const char*, kRoles> kRoleNames = {"weights", "scales", "zero_points", "global_scales", "bias"};

// A view, and how to bring it to the library's layout.
struct Piece {
  View view;
  Dtype read_as = Dtype::kOther;
  Repack repack = nullptr;
};

// I32 values that carry no information if the file is what it seems. They are read only to make sure.
struct Redundancy {
  enum class Kind : uint8_t { kGroupIndex, kSymmetricZeroPoints };
  Kind kind;
  Piece piece;
  int64_t group = 0;
};

struct StoredMatrix {
  Quantization quantization;
  std::array<std::optional<Piece>, kRoles> pieces;
  std::vector<Redundancy> redundancies;
};

struct MatrixRequest {
  std::string name;  // what its tensors' names start with
  Placement placement;
  int64_t rows = 0;
  int64_t columns = 0;
  Quantization expected;  // chosen where the tensors suit several formats
  GptqZeros gptq_zeros = GptqZeros::kUnknown;
  bool needs_bias = false;
};

StoredMatrix find_matrix(Sources& sources, const MatrixRequest& request);

// The tensor with the matrix's codes, or null.
const Tensor* peek_codes(Sources& sources, const std::string& name);

// [N, K] of a matrix that has its tensors to itself.
Shape size_of_matrix(Sources& sources, const std::string& name);

}  // namespace wd::checkpoint
