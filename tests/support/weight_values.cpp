// What the codes and scales hold.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <stdexcept>

#include "format/formats.h"
#include "format/matrix.h"
#include "support/random.h"
#include "support/text.h"
#include "support/weights.h"

namespace wd::test {
namespace {

// The values of a format's codes, for all formats but BF16.
std::vector<float> code_values(wd_format format) {
  std::vector<float> values;
  with_codec(format, [&]<class Codec>(Codec) {
    using Element = typename Codec::Element;
    const float zero = std::is_same_v<Element, Uint4Element> ? Uint4Element::kDefaultZeroPoint : 0;
    if (Element::kBits == 16) return;
    for (uint32_t code = 0; code < 1U << Element::kBits; ++code) {
      values.push_back(Element::decode(Element::kBits == 12 ? code / 2048 << 15 | code % 2048 : code) - zero);
    }
  });
  return values;
}

float typical_code(wd_format format) {
  const std::vector<float> values = code_values(format);
  float squares = 0;
  for (const float value : values) squares += std::isnan(value) ? 0 : value * value;
  return values.empty() ? 1 : std::sqrt(squares / static_cast<float>(values.size()));
}

// Fills one expert's rows, eight bytes at a time.
template <class Word>
void fill_words(const Grid& grid, int expert, const Word& next_word) {
  for (int row = 0; row < grid.rows; ++row) {
    uint8_t* bytes = grid.at(expert, row);
    int64_t done = 0;
    for (; done + 8 <= grid.row_bytes; done += 8) {
      const uint64_t word = next_word();
      std::memcpy(bytes + done, &word, 8);
    }
    const uint64_t last = next_word();
    std::memcpy(bytes + done, &last, grid.row_bytes - done);
  }
}

// `size` applies to BF16 alone, which has no scales to set it.
void fill_codes(const Projection& projection, int expert, float size, Random& random) {
  constexpr uint64_t kEachByte = 0x0101010101010101U;
  constexpr uint64_t kEachHalf = 0x0001000100010001U;
  const uint64_t lowest_exponent = (bits_of(size) >> 23) - 2;
  fill_words(projection.weights, expert, [&] {
    const uint64_t word = random.bits();
    if (projection.bits == 16) return (word & 0x81ffU * kEachHalf) + (lowest_exponent << 7) * kEachHalf;
    const uint64_t nan_codes = ((word & 0x7fU * kEachByte) + kEachByte) & 0x80U * kEachByte;
    return projection.bits == 8 ? word ^ (nan_codes >> 2) : word;
  });
}

template <class Scale>
void fill_scales(const Projection& projection, int expert, const Scale& next_scale) {
  const int columns = projection.scale_columns();
  for (int row = 0; row < projection.scales.rows; ++row) {
    for (int column = 0; column < columns; ++column) projection.set_scale(expert, row, column, next_scale());
  }
}

// Far more than real weights have, and as large as the others, so that a lost one shows.
void fill_exceptions(const Projection& projection, int expert, float size, Random& random) {
  constexpr int kCounts[] = {0, 0, 0, 1, 1, 2, 3, kRowExceptions};
  for (int row = 0; row < projection.exceptions.rows; ++row) {
    std::map<int, uint16_t> values;
    for (int left = kCounts[random.below(std::size(kCounts))]; left > 0; --left) {
      const float value = size * random.between(0.5F, 1);
      values[random.below(projection.columns)] = float_to_bf16(left % 2 == 0 ? value : -value);
    }
    projection.set_exceptions(expert, row, values);
  }
}

// `global` is the usual size of the projection's global scale.
void fill_random(const Projection& projection, const ExpertsSpec& spec, float global, Random& random) {
  if (projection.rows == 0) return;
  float size = 1 / (typical_code(spec.format) * std::sqrt(static_cast<float>(projection.columns)));
  if (projection.global_scales.data == nullptr) global = 1;
  if (projection.scale_dtype == WD_E4M3) global *= size;  // E4M3 scales have too little range to carry the size
  size /= global;
  for (int expert = 0; expert < spec.experts; ++expert) {
    fill_codes(projection, expert, size, random);
    fill_exceptions(projection, expert, size, random);
    fill_scales(projection, expert, [&] { return size * random.between(0.4F, 2); });
    fill_words(projection.zero_points, expert, [&] { return random.bits(); });
    if (projection.global_scales.rows != 0) projection.set_global_scale(expert, global * random.between(0.5F, 1.5F));
    for (int row = 0; row < projection.bias.rows; ++row) projection.set_bias(expert, row, random.between(-1, 1));
  }
}

}  // namespace

TestExperts random_experts(const ExpertsSpec& spec) {
  TestExperts experts = allocate_experts(spec);
  Random random(spec.seed);
  // Gate and up are ten times apart, as they can be in a checkpoint.
  fill_random(experts.gate, spec, 0.1F, random);
  fill_random(experts.up, spec, 1, random);
  fill_random(experts.down, spec, 0.3F, random);
  return experts;
}

TestExperts zero_experts(const ExpertsSpec& spec) {
  TestExperts experts = allocate_experts(spec);
  const uint64_t zeros = code_of(spec.format, 0) * 0x1111111111111111U;
  for (const auto member : kProjections) {
    const Projection& projection = experts.*member;
    for (int expert = 0; expert < spec.experts; ++expert) {
      fill_words(projection.weights, expert, [&] { return zeros; });
      fill_scales(projection, expert, [] { return 1.0F; });
      fill_words(projection.zero_points, expert, [] { return 0x8888888888888888U; });
      fill_words(projection.bias, expert, [] { return uint64_t{0}; });
      fill_words(projection.exceptions, expert, [] { return uint64_t{0}; });
      if (projection.global_scales.rows != 0) projection.set_global_scale(expert, 1);
    }
  }
  return experts;
}

uint32_t code_of(wd_format format, float value) {
  const std::vector<float> values = code_values(format);
  if (values.empty()) return float_to_bf16(value);
  const auto found = std::ranges::find(values, value);
  if (found == values.end()) throw std::logic_error(text(wd_format_name(format), " has no code for ", value));
  return static_cast<uint32_t>(found - values.begin());
}

}  // namespace wd::test
