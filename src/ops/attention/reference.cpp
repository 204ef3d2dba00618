#include "ops/attention/reference.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

namespace wd {
namespace {

using Vector = std::vector<double>;

// All heads of q or of k.
Vector normed_and_turned(const AttentionCall& call, const Rows& rows, const Rows& gain, int heads, int64_t sequence) {
  const Attention& attention = call.attention;
  const int width = heads * attention.head_size;
  Vector values(width);
  for (int i = 0; i < width; ++i) values[i] = rows.load(sequence, i);

  const int scope = attention.norms_all_heads ? width : attention.head_size;
  for (int first = 0; first < width && gain.data != nullptr; first += scope) {
    double* part = &values[first];
    const double root = std::sqrt(std::inner_product(part, part + scope, part, 0.0) / scope + attention.epsilon);
    for (int i = 0; i < scope; ++i) part[i] *= gain.load(0, i) / root;
  }

  const int angles = attention.rotary_size / 2;
  for (int first = 0; first < width; first += attention.head_size) {
    for (int angle = 0; angle < angles; ++angle) {
      double& real = values[first + (attention.rotary_interleaved ? 2 * angle : angle)];
      double& imaginary = values[first + (attention.rotary_interleaved ? 2 * angle + 1 : angles + angle)];
      const double cos = call.cos.load(call.angle_row(sequence), angle);
      const double sin = call.sin.load(call.angle_row(sequence), angle);
      const double turned_real = real * cos - imaginary * sin;
      imaginary = imaginary * cos + real * sin;
      real = turned_real;
    }
  }
  return values;
}

}  // namespace

ReferenceAttention reference_attention(const AttentionCall& call, int64_t sequence) {
  const Attention& attention = call.attention;
  const int size = attention.head_size;
  const Visible visible = call.visible(sequence);
  const Vector q = normed_and_turned(call, call.q, attention.q_gain, attention.heads, sequence);
  ReferenceAttention result{normed_and_turned(call, call.k, attention.k_gain, attention.kv_heads, sequence),
                            Vector(q.size())};
  for (int head = 0; head < attention.heads; ++head) {
    const int kv_head = head / attention.group;
    const auto cached = [&](const uint8_t* base, int token, int i) -> double {
      return load_real(base + call.cache.offset_of(sequence, token) + kv_head * call.cache.head_stride + 2L * i,
                       WD_BF16);
    };
    Vector scores;
    for (int token = visible.first; token < visible.end; ++token) {
      double dot = 0;
      for (int i = 0; i < size; ++i) {
        const bool is_new = token == visible.end - 1;
        dot += q[head * size + i] * (is_new ? result.key[kv_head * size + i] : cached(call.cache.keys, token, i));
      }
      scores.push_back(dot * attention.scale);
    }
    scores.push_back(attention.sinks.data == nullptr ? -std::numeric_limits<double>::infinity()
                                                     : attention.sinks.load(0, head));
    const double largest = *std::ranges::max_element(scores);
    double total = 0;
    for (double& score : scores) total += score = std::exp(score - largest);
    for (int token = visible.first; token < visible.end; ++token) {
      for (int i = 0; i < size; ++i) {
        const bool is_new = token == visible.end - 1;
        const double value = is_new ? call.v.load(sequence, kv_head * size + i) : cached(call.cache.values, token, i);
        result.y[head * size + i] += scores[token - visible.first] / total * value;
      }
    }
  }
  return result;
}

}  // namespace wd
