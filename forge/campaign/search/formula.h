// What a problem computes, as a graph of pointwise steps, reductions along the last axis and one matrix product.
// Every tensor is seen as rows by columns, where the columns are the output's last axis.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "forge/problem/problem.h"

namespace wd::forge {

// Which of the output's indices a value depends on; the bits combine.
enum Extent : std::uint8_t { kUniform = 0, kPerRow = 1, kPerColumn = 2, kPerElement = 3 };

struct Node {
  enum class Kind : std::uint8_t { kInput, kConstant, kPointwise, kSum, kMean, kMax, kProduct };
  Kind kind = Kind::kConstant;
  std::string code;  // kPointwise: C++, with {0}, {1} and {2} for the arguments; kInput and kConstant: the whole of it
  std::vector<int> arguments;
  int extent = kUniform;
  int passes = 0;  // how many reductions must be finished before it is known

  bool operator==(const Node&) const = default;
};

struct Formula {
  std::vector<Node> nodes;  // each after its arguments
  std::vector<int> outputs;
  std::vector<int> reductions;     // in the order of their passes
  std::vector<int> input_extents;  // kUniform also for an input that is unused, or only multiplied
  std::vector<DType> input_types;
  DType dtype = DType::kFloat32;  // of the outputs and the product's operands

  // The product, if any: of inputs [rows, K] and [K, columns], the second stored as [columns, K] if transposed.
  int left = -1;
  int right = -1;
  bool right_transposed = false;
};

// Reads the reference's `run`, without running it. Throws wd::Error, saying what is beyond a formula.
Formula read_formula(const Definition& definition);

// The formula as C++ and CUDA: constants, and the functions `term`, `settle` and `finish` that the templates call.
std::string code_for(const Formula& formula);

}  // namespace wd::forge
