#include "bench/gates.h"

#include <cmath>
#include <utility>

#include "format/dtype.h"
#include "measure/random.h"

namespace wd::bench {
namespace {

constexpr float kLogitBiasDeviation = 0.1F;
constexpr float kSelectionBiasDeviation = 0.002F;

}  // namespace

std::vector<uint8_t> draw_gates(const Model& model, uint64_t seed) {
  measure::Random random(seed);
  std::vector<uint8_t> gates;
  const auto append = [&](size_t count, wd_dtype dtype, float deviation) {
    const size_t start = gates.size();
    const size_t width = dtype_bytes(dtype);
    gates.resize(start + count * width);
    for (size_t i = 0; i < count; ++i) store_float(&gates[start + i * width], dtype, deviation * random.bell());
  };
  const size_t experts = model.experts.num_experts;
  const int hidden = model.experts.hidden;
  append((experts + (model.has_shared_gate ? 1 : 0)) * hidden, WD_BF16, 1 / std::sqrt(static_cast<float>(hidden)));
  if (model.has_logit_bias) append(experts, WD_F32, kLogitBiasDeviation);
  if (model.has_selection_bias) append(experts, WD_F32, kSelectionBiasDeviation);
  return gates;
}

void bind_gates(const Model& model, const uint8_t* gates, wd_router& router, wd_block& block) {
  const auto take = [&](size_t bytes) { return std::exchange(gates, gates + bytes); };
  const size_t experts = model.experts.num_experts;
  const size_t row_bytes = sizeof(uint16_t) * model.experts.hidden;
  router = model.router;
  router.hidden = model.experts.hidden;
  router.dtype = WD_BF16;
  router.logit_dtype = WD_F32;  // rounded logits would differ from the reference's by a whole step now and then
  router.weights = take(experts * row_bytes);
  if (model.has_shared_gate) block.shared_gate = take(row_bytes);
  if (model.has_logit_bias) router.logit_bias = reinterpret_cast<const float*>(take(experts * sizeof(float)));
  if (model.has_selection_bias) router.selection_bias = reinterpret_cast<const float*>(take(experts * sizeof(float)));
  block.router = &router;
}

}  // namespace wd::bench
