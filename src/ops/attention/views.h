// Decode attention as the back ends get it: checked, with defaults filled in, and plain enough to pass to a kernel.
#pragma once

#include <warpdecode/step.h>

#include <cstdint>

#include "base/fast_divisor.h"
#include "ops/moe/views.h"

namespace wd {

constexpr int kLargestHead = 128;

struct Attention {
  int heads;
  int kv_heads;
  int head_size;
  int group;   // heads of q for each of k and v
  int window;  // at least any length, where there is none
  float scale;
  float epsilon;
  bool norms_all_heads;
  Rows q_gain;  // optional
  Rows k_gain;
  int rotary_size;
  bool rotary_interleaved;
  Rows sinks;  // optional
  bool read_early;

  // RoPE gives value `index` of a head, which is below rotary_size, its cosine and its partner's signed sine.
  struct Turn {
    int partner;
    int angle;
    float sign;
  };
  [[nodiscard]] WD_HOST_DEVICE Turn turn_of(int index) const {
    if (rotary_interleaved) return {index ^ 1, index / 2, index % 2 == 0 ? -1.0F : 1.0F};
    const int half = rotary_size / 2;
    return index < half ? Turn{index + half, index, -1} : Turn{index - half, index - half, 1};
  }
};

struct Cache {
  uint8_t* keys;
  uint8_t* values;
  int64_t page_stride;
  int64_t head_stride;
  int64_t slot_stride;
  int pages;
  FastDivisor page_size;
  FastDivisor slots;  // of one sequence
  Rows page_table;    // optional
  bool ring;

  // The bytes from `keys` or `values` to head 0 of a token, or -1 if its page does not exist.
  [[nodiscard]] WD_HOST_DEVICE int64_t offset_of(int64_t sequence, int token) const {
    const int slot = ring ? slots.remainder(token) : token;
    if (page_table.data == nullptr) return sequence * page_stride + slot * slot_stride;
    const int page = page_table.row<int32_t>(sequence)[page_size.divide(slot)];
    return page >= 0 && page < pages ? page * page_stride + page_size.remainder(slot) * slot_stride : -1;
  }
};

// The tokens that a sequence's new token sees, of which it is the last.
struct Visible {
  int first;
  int end;
  bool faulty;  // then there are none, and the result is NaN

  [[nodiscard]] WD_HOST_DEVICE int count() const { return end - first; }
};

struct AttentionCall {
  Attention attention;
  Cache cache;
  int64_t tokens;
  Rows q, k, v, y;
  const int32_t* lengths;
  const int32_t* starts;  // optional
  Rows cos, sin;
  Rows positions;  // optional
  int64_t angle_rows;

  [[nodiscard]] WD_HOST_DEVICE int64_t angle_row(int64_t sequence) const {
    return positions.data == nullptr ? sequence : positions.load_id(sequence, 0);
  }

  [[nodiscard]] WD_HOST_DEVICE Visible visible(int64_t sequence) const {
    const int length = lengths[sequence];
    const int start = starts == nullptr ? 0 : starts[sequence];
    const int64_t row = angle_row(sequence);
    if (start >= 0 && length >= 0 && length <= start) return {0, 0, false};
    const int longest = cache.ring ? WD_MAX_CONTEXT : cache.slots.divisor;
    if (start < 0 || length < 0 || length > longest || row < 0 || row >= angle_rows) return {0, 0, true};
    return {length - start > attention.window ? length - attention.window : start, length, false};
  }
};

}  // namespace wd
