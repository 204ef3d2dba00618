// The two ends of a step: from token ids to their rows, and from logits to ids.
#pragma once

#include <cstdint>

#include "ops/moe/views.h"

namespace wd {

struct TokenIds {
  int64_t count;
  int vocabulary;
  Rows ids;  // one column
};

struct EmbedCall {
  TokenIds tokens;
  Rows table;
  int width;
  float scale;
  Rows y;

  [[nodiscard]] WD_HOST_DEVICE float value(int64_t id, int column) const {
    if (id < 0 || id >= tokens.vocabulary) return float_from_bits(kFloatNanBits);
    return scale * bf16_to_float(table.row<uint16_t>(id)[column]);
  }
};

struct ArgmaxCall {
  TokenIds tokens;
  Rows logits;
};

// Orders logits as argmax does: NaN on top, and the two zeros equal.
WD_HOST_DEVICE uint32_t argmax_key(float logit) {
  const uint32_t bits = bits_of(logit);
  const uint32_t magnitude = bits & 0x7fffffffU;
  if (magnitude > kFloatInfinityBits) return 0xffffffffU;
  return bits == magnitude ? 0x80000000U + magnitude : 0x80000000U - magnitude;
}

}  // namespace wd
