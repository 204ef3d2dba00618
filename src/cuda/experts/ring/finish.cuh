// From the sums of a row's quarters to its result. The ring and the burst kernels end here, which keeps their bits the
// same.
#pragma once

#include "cuda/experts/ring/multiply.cuh"

namespace wd::cuda {

template <class Codec>
__device__ __forceinline__ float unshrunk(float dot) {
  constexpr float kShrink = QuarterShape<Codec>::kShrink;
  return kShrink == 1 ? dot : __fmul_rn(dot, kShrink);
}

// quarter_sum(q) gives a row of each half of a strip.
template <class Codec, class QuarterSum>
__device__ __forceinline__ float2 add_quarters(const QuarterSum& quarter_sum) {
  float2 dots = quarter_sum(0);
#pragma unroll
  for (int quarter = 1; quarter < kWarpgroupWarps; ++quarter) {
    const float2 part = quarter_sum(quarter);
    dots = {dots.x + part.x, dots.y + part.y};
  }
  return {unshrunk<Codec>(dots.x), unshrunk<Codec>(dots.y)};
}

template <class Codec>
class RowExtras {
 public:
  // `table` is the field table of a strip's last stage, and `row` counts through both halves.
  __device__ __forceinline__ void read(const RingPhase& phase, int half, uint32_t table, int row) {
    if (!phase.has_extras && !Codec::kExceptions) return;
    const auto place = [&](RowField field) { return shared_at<uint32_t>(table + field_entry(field, row)); };
    if constexpr (Codec::kExceptions) exceptions_ = shared_at<ExceptionRecord>(place(kExceptionsField));
    const Matrix& matrix = phase.halves[half];
    if (matrix.bias.data != nullptr) bias_ = load_real(&shared_at<uint8_t>(place(kBiasField)), matrix.bias_dtype);
    if (matrix.global_scales.data != nullptr) global_scale_ = shared_at<float>(place(kGlobalScaleField));
  }

  // inputs() points at the pair's inputs, and input_weight() is what they count for.
  template <class Inputs, class InputWeight>
  __device__ __forceinline__ float finish(const RingPhase& phase, int half, float dot, const Inputs& inputs,
                                          const InputWeight& input_weight) const {
    // Exceptions that fit their records were added along the way.
    if (Codec::kExceptions && exceptions_.listed() != 0)
      dot = phase.halves[half].exceptions.added_to(dot, exceptions_, inputs());
    return phase.has_extras ? fmaf(__fmul_rn(dot, global_scale_), input_weight(), bias_) : dot;
  }

 private:
  float bias_ = 0;
  float global_scale_ = 1;
  ExceptionRecord exceptions_{};
};

}  // namespace wd::cuda
