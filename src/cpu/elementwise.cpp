// Plain loops, written so that compilers vectorise them.
#include "cpu/elementwise.h"

#include <cmath>
#include <cstring>

#include "cpu/widest.h"

namespace wd::cpu {
namespace {

// Within 3e-7 of 1 / (1 + e^-value), and 0 where that exponential overflows.
inline float vector_sigmoid(float value) {
  constexpr float kRounder = 0x1.8p23F + 127;     // leaves a biased exponent in the low bits
  const float low = -value < -80 ? -80 : -value;  // comparisons, so that NaN passes through
  const float power = low > 89 ? 89 : low;
  const float shifted = power * 1.44269504F + kRounder;
  const float whole = shifted - kRounder;
  const float rest = (power - whole * 0.693359375F) + whole * 2.12194440e-4F;  // ln 2 in two parts; the first is exact
  float series = 1.0F / 720;
  for (const float coefficient : {1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F})
    series = series * rest + coefficient;
  // The power of two is halved, since 2^128 is no float.
  return 1 / (1 + series * 2 * float_from_bits((bits_of(shifted) - 1) << 23));
}

inline float clamped(float value, float limit) {
  const float low = value > limit ? limit : value;
  return low < -limit ? -limit : low;
}

template <class Argument>
void activate_gated(Activation activation, const float* gates, Floats ups, const Argument& argument) {
  for (size_t i = 0; i < ups.size(); ++i) {
    const float gate = gates[i] > activation.gate_limit ? activation.gate_limit : gates[i];
    ups[i] = gate * vector_sigmoid(argument(gate)) * (clamped(ups[i], activation.limit) + activation.beta);
  }
}

}  // namespace

void load(const Rows& rows, int64_t index, int column, Floats values) {
  with_widest_vectors([=] {
    const auto* codes = reinterpret_cast<const uint16_t*>(rows.at(index, column));
    if (rows.dtype == WD_F32) {
      std::memcpy(values.data(), codes, values.size_bytes());
    } else if (rows.dtype == WD_BF16) {
      for (size_t i = 0; i < values.size(); ++i) values[i] = bf16_to_float(codes[i]);
    } else {
      for (size_t i = 0; i < values.size(); ++i) values[i] = f16_to_float(codes[i]);
    }
  });
}

void store(const Rows& rows, int64_t index, int column, Floats values) {
  with_widest_vectors([=] {
    auto* codes = reinterpret_cast<uint16_t*>(rows.at(index, column));
    if (rows.dtype == WD_F32) {
      std::memcpy(codes, values.data(), values.size_bytes());
    } else if (rows.dtype == WD_BF16) {
      for (size_t i = 0; i < values.size(); ++i) codes[i] = float_to_bf16(values[i]);
    } else {
      for (size_t i = 0; i < values.size(); ++i) codes[i] = float_to_f16(values[i]);
    }
  });
}

void add_scaled(float weight, Floats values, float* sums) {
  with_widest_vectors([=] {
    for (size_t i = 0; i < values.size(); ++i) sums[i] += weight * values[i];
  });
}

void scale_and_add(float scale, Floats values, const float* addends) {
  with_widest_vectors([=] {
    if (addends == nullptr) {
      for (float& value : values) value = scale * value + 0.0F;
    } else if (scale == 1) {
      for (size_t i = 0; i < values.size(); ++i) values[i] += addends[i];
    } else {
      for (size_t i = 0; i < values.size(); ++i) values[i] = std::fma(scale, values[i], addends[i]);
    }
  });
}

void finish(const Matrix& matrix, int expert, int first_row, float weight, Floats dots) {
  with_widest_vectors([=, &matrix] {
    const float global_scale = matrix.global_scale(expert);
    for (float& dot : dots) dot = dot * global_scale * weight + 0.0F;  // as a bias of zero would, this clears -0's sign
    if (matrix.bias.data == nullptr) return;
    for (size_t i = 0; i < dots.size(); ++i) dots[i] += matrix.bias_at(expert, first_row + static_cast<int>(i));
  });
}

// The formulas are those of Activation::operator(), whose call of exp() would keep the loops scalar.
void activate(const Activation& activation, const float* gate, Floats up) {
  with_widest_vectors([=] {
    if (activation.kind == WD_RELU2) {
      const float limit = activation.limit;
      for (float& value : up) {
        const float kept = clamped(value, limit);
        value = kept < 0 ? 0 : kept * kept;
      }
    } else if (activation.kind == WD_SWIGLU) {
      activate_gated(activation, gate, up, [alpha = activation.alpha](float value) { return alpha * value; });
    } else {
      activate_gated(activation, gate, up,
                     [](float value) { return 1.5957691216057308F * (value + 0.044715F * value * value * value); });
    }
  });
}

}  // namespace wd::cpu
