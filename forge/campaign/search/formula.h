// What a problem computes, as a graph of pointwise steps, reductions along a row and one matrix product.
// Every tensor is seen as rows by columns, where the columns are its last axes.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "forge/problem/json.h"
#include "forge/problem/problem.h"

namespace wd::forge {

// Which of the two indices a value depends on; the bits combine.
enum Extent : std::uint8_t { kUniform = 0, kPerRow = 1, kPerColumn = 2, kPerElement = 3 };

struct Node {
  enum class Kind : std::uint8_t { kInput, kConstant, kPointwise, kSum, kMean, kMax, kProduct };
  Kind kind = Kind::kConstant;
  std::string code;  // kPointwise: C++, with {0}, {1} and {2} for the arguments; kInput and kConstant: the whole of it
  std::vector<int> arguments;
  int extent = kUniform;
  int passes = 0;  // how many reductions must be finished before it is known
};

struct Operand {
  static constexpr int kNotRead = -1;
  DType dtype = DType::kFloat32;
  int extent = kNotRead;  // as for an input that is a scalar, unused, or only multiplied
  int node = 0;           // of an output
};

struct Formula {
  std::vector<Node> nodes;  // each after its arguments
  std::vector<Operand> inputs;
  std::vector<Operand> outputs;
  std::vector<int> reductions;    // in the order of their passes
  DType dtype = DType::kFloat32;  // of the product's operands, or else of the first output

  // Among the inputs and then the outputs, a tensor that has every element; and the first of its axes that make a row.
  int sized_by = 0;
  int row_axis = 0;

  // The product, if any: of inputs [rows, K] and [K, columns], the second stored as [columns, K] if transposed.
  int left = -1;
  int right = -1;
  bool right_transposed = false;
};

// From a Tracer's trace. Throws wd::Error, saying what is beyond a formula.
Formula read_formula(const Definition& definition, const Field& trace);

// The formula as C++ and CUDA: constants, and the functions `term`, `settle` and `finish` that the templates call.
std::string code_for(const Formula& formula);

}  // namespace wd::forge
