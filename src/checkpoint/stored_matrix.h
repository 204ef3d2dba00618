// Works out a matrix's format from its tensors: their names, types and shapes, and GPTQ's indices and zero points.
#pragma once

#include <cstdint>
#include <string>

#include "checkpoint/piece.h"
#include "checkpoint/placement.h"
#include "checkpoint/sources.h"

namespace wd::checkpoint {

struct MatrixRequest {
  std::string name;  // what its tensors' names start with
  Placement placement;
  int64_t rows = 0;
  int64_t columns = 0;
  Declared declared;  // chosen where the tensors suit several formats
  GptqZeros gptq_zeros = GptqZeros::kUnknown;
  QuarkIntegers quark_integers = QuarkIntegers::kNone;
  bool needs_bias = false;
};

StoredMatrix find_matrix(Sources& sources, const MatrixRequest& request);

// The tensor with the matrix's codes, or null.
const Tensor* peek_codes(Sources& sources, const std::string& name);

// [N, K] of a matrix that has its tensors to itself.
Shape size_of_matrix(Sources& sources, const MatrixRequest& request);

}  // namespace wd::checkpoint
