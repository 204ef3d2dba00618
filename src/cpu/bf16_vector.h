// The bits of eight BF16 numbers, in a vector that every processor has.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "format/quantize_octet.h"

namespace wd::cpu {

using Bf16Vector = int16_t __attribute__((vector_size(16)));

inline Bf16Vector load_vector(const uint8_t* row, int column) {
  Bf16Vector codes;
  std::memcpy(&codes, octet_address<16>(row, column), sizeof codes);
  return codes;
}

inline Bf16Vector larger(Bf16Vector a, Bf16Vector b) { return a > b ? a : b; }

inline int largest_of(Bf16Vector codes) {
  int16_t largest = codes[0];
#pragma GCC unroll 1  // left as a loop, this becomes a few shuffles
  for (int i = 0; i < kOctet; ++i) largest = std::max(largest, codes[i]);
  return largest;
}

}  // namespace wd::cpu
