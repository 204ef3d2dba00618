// The inner loops, in a portable, an AVX2 and an AVX-512 version.
#pragma once

#include <warpdecode/warpdecode.h>

#include <array>
#include <cstdint>
#include <span>

#include "format/quantize.h"

namespace wd::cpu {

constexpr int kRowGroup = 4;
constexpr int kMaxTileRows = 128;
constexpr int kInputGroup = 3;      // many inputs are multiplied fastest in multiples of this
constexpr int kMaxTileInputs = 24;  // each takes 3 KB of stack

// Some rows of one expert, and the BF16 vectors to multiply them by.
struct Tile {
  wd_format format;
  const Matrix& matrix;
  int expert;
  Span rows;  // a multiple of kRowGroup
  std::span<const uint16_t* const> inputs;
  // If known, whose same rows the thread takes next, so that their start can be on its way.
  const Matrix* next_matrix = nullptr;
  int next_expert = 0;
};

using Inputs = std::array<const uint16_t*, kMaxTileInputs>;

// [input][row - rows.begin]
using Dots = std::array<std::array<float, kMaxTileRows>, kMaxTileInputs>;

struct Kernels {
  // Dot products with the block scales but not the global one. The bits of each depend on its row and input alone.
  void (*multiply)(const Tile& tile, Dots& dots);
  void (*dequantize_row)(const QuantizeJob& job, int dense_expert, int row);  // not for packed BF16
};

enum class InstructionSet { kPortable, kAvx2, kAvx512 };

inline InstructionSet best_instruction_set() {
#ifdef __x86_64__
  // Each of these implies the rest of what its kernels are compiled for.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    const bool has_avx512 = __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vbmi");
    return has_avx512 ? InstructionSet::kAvx512 : InstructionSet::kAvx2;
  }
#endif
  return InstructionSet::kPortable;
}

// The best that this processor and context.tuning allow. Throws on tuning that the CPU back end does not know.
InstructionSet instruction_set(const wd_context& context);
Kernels choose_kernels(InstructionSet set, wd_format format);

Kernels portable_kernels();

namespace avx2 {  // x86-64 only
decltype(Kernels::multiply) multiply_for(wd_format format);
decltype(Kernels::dequantize_row) dequantize_row_for(wd_format format);
}  // namespace avx2

namespace avx512 {  // x86-64 only
decltype(Kernels::multiply) multiply_for(wd_format format);
}  // namespace avx512

}  // namespace wd::cpu
