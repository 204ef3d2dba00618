#pragma once

#include <warpdecode/warpdecode.h>

#include <cmath>

#include "base/numbers.h"

namespace wd {

template <class Real>
WD_HOST_DEVICE Real sigmoid(Real value) {
  return 1 / (1 + std::exp(-value));
}

// Within 1e-6, which is plenty for a value that is about to be rounded to BF16.
template <class Real>
WD_HOST_DEVICE Real quick_sigmoid(Real value) {
#ifdef __CUDA_ARCH__
  return __fdividef(1, 1 + __expf(-value));
#else
  return sigmoid(value);
#endif
}

struct Activation {
  wd_activation kind;
  float alpha;
  float beta;
  float limit;  // infinity for none
  float gate_limit;

  [[nodiscard]] WD_HOST_DEVICE bool gated() const { return kind != WD_RELU2; }

  // Clamps are comparisons, not min and max, so that NaN passes through.
  template <class Real>
  WD_HOST_DEVICE Real operator()(Real gate, Real up) const {
    if (gate > gate_limit) gate = gate_limit;
    if (up > limit) up = limit;
    if (up < -limit) up = -limit;
    if (kind == WD_RELU2) return up < 0 ? 0 : up * up;
    // 0.5 (1 + tanh z) = sigmoid(2z), and the constant is 2 sqrt(2 / pi).
    const Real argument =
        kind == WD_SWIGLU ? alpha * gate : Real(1.5957691216057308) * (gate + Real(0.044715) * gate * gate * gate);
    return gate * quick_sigmoid(argument) * (up + beta);
  }
};

}  // namespace wd
