// Decode attention. The new keys and values are stored first. Then a task owns one head of one sequence, and goes
// through its keys in order with a running softmax.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>

#include "cpu/pool.h"
#include "cpu/portable.h"
#include "cpu/step.h"
#include "cpu/widest.h"

namespace wd::cpu {
namespace {

using Head = std::array<float, kLargestHead>;

Head normed_and_turned(const AttentionCall& call, const Rows& rows, const Rows& gain, int heads, int64_t sequence,
                       int head) {
  const Attention& attention = call.attention;
  const int size = attention.head_size;
  Head values{};
  for (int i = 0; i < size; ++i) values[i] = rows.load(sequence, head * size + i);
  if (gain.data != nullptr) {
    const Span scope = attention.norms_all_heads ? Span{0, heads * size} : Span{head * size, (head + 1) * size};
    double squares = 0;
    for (int i = scope.begin; i < scope.end; ++i) squares += double{rows.load(sequence, i)} * rows.load(sequence, i);
    const auto factor = static_cast<float>(1 / std::sqrt(squares / (scope.end - scope.begin) + attention.epsilon));
    for (int i = 0; i < size; ++i) values[i] *= factor * gain.load(0, head * size + i - scope.begin);
  }
  Head turned = values;
  const int64_t row = call.angle_row(sequence);
  for (int i = 0; i < attention.rotary_size; ++i) {
    const auto [partner, angle, sign] = attention.turn_of(i);
    turned[i] = values[i] * call.cos.load(row, angle) + sign * values[partner] * call.sin.load(row, angle);
  }
  return turned;
}

void store_new_token(const AttentionCall& call, int64_t sequence, int head) {
  const Attention& attention = call.attention;
  const Visible visible = call.visible(sequence);
  const int64_t token = visible.count() == 0 ? -1 : call.cache.offset_of(sequence, visible.end - 1);
  if (token < 0) return;
  const int64_t offset = token + head * call.cache.head_stride;
  const Head key = normed_and_turned(call, call.k, attention.k_gain, attention.kv_heads, sequence, head);
  auto* stored = reinterpret_cast<uint16_t*>(call.cache.keys + offset);
  for (int i = 0; i < attention.head_size; ++i) stored[i] = float_to_bf16(key[i]);
  std::memcpy(call.cache.values + offset, call.v.at(sequence, int64_t{head} * attention.head_size),
              attention.head_size * sizeof(uint16_t));
}

float dot(const Head& q, const uint16_t* key, int size) {
  Lanes lanes{};
  for (int first = 0; first < size; first += kOctet) {
#pragma GCC unroll 1  // left as a loop, this is what becomes the vector
    for (int i = 0; i < kOctet; ++i) lanes[i] += q[first + i] * bf16_to_float(key[first + i]);
  }
  return sum_of(lanes);
}

Head attend(const AttentionCall& call, int64_t sequence, int head) {
  const Attention& attention = call.attention;
  const Visible visible = call.visible(sequence);
  Head sums{};
  Head spoilt;
  spoilt.fill(std::numeric_limits<float>::quiet_NaN());
  if (visible.count() == 0) return visible.faulty ? spoilt : sums;

  const Head q = normed_and_turned(call, call.q, attention.q_gain, attention.heads, sequence, head);
  float peak = std::numeric_limits<float>::lowest();
  float mass = 0;
  const auto add_score = [&](float score) {
    if (score > peak) {
      const float shrink = std::exp(peak - score);
      for (float& sum : sums) sum *= shrink;
      mass *= shrink;
      peak = score;
    }
    const float weight = std::exp(score - peak);
    mass += weight;
    return weight;
  };
  for (int token = visible.first; token < visible.end; ++token) {
    const int64_t place = call.cache.offset_of(sequence, token);
    if (place < 0) return spoilt;
    const int64_t offset = place + head / attention.group * call.cache.head_stride;
    const auto* key = reinterpret_cast<const uint16_t*>(call.cache.keys + offset);
    const auto* value = reinterpret_cast<const uint16_t*>(call.cache.values + offset);
    const float weight = add_score(attention.scale * dot(q, key, attention.head_size));
    for (int i = 0; i < attention.head_size; ++i) sums[i] += weight * bf16_to_float(value[i]);
  }
  if (attention.sinks.data != nullptr) add_score(attention.sinks.load(0, head));
  for (float& sum : sums) sum /= mass;
  return sums;
}

}  // namespace

void run(const wd_context& context, const AttentionCall& call) {
  const Attention& attention = call.attention;
  parallel_for(context.threads, call.tokens, [&](int64_t sequence) {
    for (int head = 0; head < attention.kv_heads; ++head) store_new_token(call, sequence, head);
  });
  parallel_for(context.threads, call.tokens * attention.heads, [&](int64_t task) {
    const int64_t sequence = task / attention.heads;
    const auto head = static_cast<int>(task % attention.heads);
    Head y;
    with_widest_vectors([&] { y = attend(call, sequence, head); });
    for (int i = 0; i < attention.head_size; ++i) call.y.store(sequence, head * attention.head_size + i, y[i]);
  });
}

}  // namespace wd::cpu
