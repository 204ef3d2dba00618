// Where a call's tensors lie in the memory that the reference and the candidate share:
//
//   | guard | input 0 | guard | input 1 | guard | output 0 | guard |
//
// Every byte that is not a tensor's belongs to a guard, and the tensors move from call to call.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "forge/problem/problem.h"

namespace wd::forge {

struct Tensor {
  std::string name;
  DType dtype = DType::kFloat32;
  bool scalar = false;  // passed by value
  Shape shape;

  [[nodiscard]] std::int64_t elements() const;
  [[nodiscard]] std::int64_t bytes() const { return scalar ? 0 : elements() * bytes_of(dtype); }
};

struct Region {
  std::int64_t start = 0;
  std::int64_t size = 0;
};

struct Placement {
  std::vector<Region> tensors;  // the inputs, then the outputs
  std::vector<Region> guards;   // guard i lies just before tensor i
  int guard_byte = 0;
};

inline constexpr std::int64_t kTensorAlignment = 256;
inline constexpr std::int64_t kGuardBytes = 4096;

std::int64_t arena_bytes(const std::vector<Tensor>& tensors);
Placement place(const std::vector<Tensor>& tensors, std::uint64_t seed);

// What an output's bytes hold before the call: NaN in every float type that has one.
int poison_byte(DType dtype);

// From the kernel's entropy: no candidate can predict it.
std::uint64_t secret();

}  // namespace wd::forge
