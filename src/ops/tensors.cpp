#include "ops/tensors.h"

#include <cmath>

#include "base/error.h"

namespace wd {
namespace {

Rows aligned_rows(const void* data, int64_t stride, wd_dtype dtype, int64_t columns, int64_t alignment, Field field,
                  const char* stride_name) {
  const int64_t bytes = columns * dtype_bytes(dtype);
  require_pointer(data, alignment, field);
  return {static_cast<uint8_t*>(const_cast<void*>(data)),
          checked_stride(stride, bytes, bytes, alignment, {field.owner, stride_name}), dtype};
}

// The g at which g * sigmoid(alpha * g) reaches `cap`. It only rises from there, so to clamp g is to cap it.
float gate_at_cap(double cap, double alpha) {
  double low = cap;
  double high = 2 * cap;
  for (int bit = 0; bit < std::numeric_limits<float>::digits + 2; ++bit) {
    const double middle = (low + high) / 2;
    (middle * sigmoid(alpha * middle) < cap ? low : high) = middle;
  }
  return static_cast<float>(high);
}

}  // namespace

void require_width(int32_t width, Field field) {
  require_range(width, 8, WD_MAX_WIDTH, field);
  require_multiple(width, 8, field);
}

void require_known(int32_t value, int32_t last, Field field) {
  if (value < 0 || value > last) fail(ErrorKind::kUnsupported, "{}.{} {} is unknown", field.owner, field.name, value);
}

wd_dtype bf16_by_default(int32_t dtype, Field field) { return checked_dtype(dtype, {WD_BF16, WD_F16, WD_F32}, field); }
wd_dtype f32_by_default(int32_t dtype, Field field) { return checked_dtype(dtype, {WD_F32, WD_BF16, WD_F16}, field); }

float checked_factor(float factor, Field field) {
  require(std::isfinite(factor), "{}.{} is {}; it must be finite", field.owner, field.name, factor);
  return factor == 0 ? 1 : factor;
}

float checked_epsilon(float epsilon, Field field) {
  require(std::isfinite(epsilon) && epsilon >= 0, "{}.{} is {}; it must be finite and not negative", field.owner,
          field.name, epsilon);
  return epsilon;
}

Activation checked_activation(int32_t kind, float alpha, float beta, float limit, const char* owner) {
  require_known(kind, WD_SWIGLU_CAPPED, {owner, "activation"});
  require(std::isfinite(beta), "{}.beta is {}; it must be finite", owner, beta);
  require(limit >= 0, "{}.limit is {}; it must be positive, or 0 for none", owner, limit);
  alpha = checked_factor(alpha, {owner, "alpha"});
  const bool capped = kind == WD_SWIGLU_CAPPED;
  require(!capped || alpha > 0, "{}.alpha is {}; under a cap it must be positive", owner, alpha);
  if (limit == 0) limit = std::numeric_limits<float>::infinity();
  return {.kind = capped ? WD_SWIGLU : static_cast<wd_activation>(kind),
          .alpha = alpha,
          .beta = beta,
          .limit = limit,
          .gate_limit = capped ? gate_at_cap(limit, alpha) : limit};
}

Rows checked_rows(const void* data, int64_t stride, wd_dtype dtype, int64_t columns, Field field,
                  const char* stride_name) {
  return aligned_rows(data, stride, dtype, columns, dtype_bytes(dtype), field, stride_name);
}

Rows checked_vectors(const void* data, int64_t stride, int64_t columns, Field field, const char* stride_name) {
  return aligned_rows(data, stride, WD_BF16, columns, 16, field, stride_name);
}

Rows optional_vectors(const void* data, int64_t stride, int64_t columns, Field field, const char* stride_name) {
  return data == nullptr ? Rows{} : checked_vectors(data, stride, columns, field, stride_name);
}

bool overlap(const Footprint& left, const Footprint& right) {
  if (left.rows.data == nullptr || right.rows.data == nullptr) return false;
  const auto start = [](const Footprint& tensor) { return reinterpret_cast<intptr_t>(tensor.rows.data); };
  const auto bytes = [](const Footprint& tensor) { return tensor.columns * dtype_bytes(tensor.rows.dtype); };
  if (const int64_t stride = left.rows.stride; stride == right.rows.stride) {
    const int64_t gap = (((start(right) - start(left)) % stride) + stride) % stride;
    if (gap >= bytes(left) && gap + bytes(right) <= stride) return false;
  }
  const auto ends_before = [&](const Footprint& first, const Footprint& second) {
    const double last_row = static_cast<double>(first.count - 1) * static_cast<double>(first.rows.stride);
    return static_cast<double>(start(first) + bytes(first)) + last_row <= static_cast<double>(start(second));
  };
  return !ends_before(left, right) && !ends_before(right, left);
}

void require_apart(std::initializer_list<Footprint> outputs, std::initializer_list<Footprint> inputs) {
  const auto check = [](const Footprint& output, const Footprint& other) {
    require(!overlap(output, other), "{}.{} overlaps {}.{}", output.field.owner, output.field.name, other.field.owner,
            other.field.name);
  };
  for (const Footprint* output = outputs.begin(); output != outputs.end(); ++output) {
    for (const Footprint& input : inputs) check(*output, input);
    for (const Footprint* earlier = outputs.begin(); earlier != output; ++earlier) check(*output, *earlier);
  }
}

}  // namespace wd
