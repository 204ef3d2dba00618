#include "checkpoint/load.h"

#include <algorithm>
#include <cstring>
#include <string_view>

#include "checkpoint/widen.h"

namespace wd::checkpoint {
namespace {

// An array's address and type; null and 0 where there is no such array.
struct Found {
  const void* data = nullptr;
  int32_t dtype = WD_DTYPE_DEFAULT;

  [[nodiscard]] const float* floats() const { return static_cast<const float*>(data); }
};

Found find(std::span<const Array> arrays, std::string_view name, const AddressOf& address_of) {
  const auto array = std::ranges::find(arrays, name, &Array::name);
  return array == arrays.end() ? Found{} : Found{address_of(*array), public_dtype(array->dtype())};
}

// From the arrays named "OWNER.weights" and so on.
wd_projection bind_projection(std::span<const Array> arrays, const std::string& owner, const AddressOf& address_of) {
  const auto part = [&](Role role) { return find(arrays, owner + "." + kRoleNames.at(role), address_of); };
  const Found scales = part(kScales);
  const Found bias = part(kBias);
  wd_projection projection{};
  projection.size = sizeof projection;
  projection.weights = part(kWeights).data;
  projection.scales = scales.data;
  projection.scale_dtype = scales.dtype;
  projection.zero_points = part(kZeroPoints).data;
  projection.global_scales = part(kGlobalScales).floats();
  projection.bias = bias.data;
  projection.bias_dtype = bias.dtype;
  return projection;
}

void bind_experts(wd_experts& experts, std::array<wd_projection, 3>& projections, std::span<const Array> arrays,
                  const std::string& owner, const AddressOf& address_of) {
  const auto bound = [&](wd_projection& projection, const char* name) -> const wd_projection* {
    projection = bind_projection(arrays, owner + name, address_of);
    return projection.weights == nullptr ? nullptr : &projection;
  };
  experts.gate = bound(projections[0], ".gate");
  experts.up = bound(projections[1], ".up");
  experts.down = bound(projections[2], ".down");
}

void bind_router(wd_router& router, std::span<const Array> arrays, const AddressOf& address_of) {
  const Found weights = find(arrays, "router.weights", address_of);
  router.weights = weights.data;
  router.dtype = weights.dtype;
  if (weights.data != nullptr && router.logit_dtype != WD_F32) router.logit_dtype = weights.dtype;
  router.logit_bias = find(arrays, "router.logit_bias", address_of).floats();
  router.selection_bias = find(arrays, "router.selection_bias", address_of).floats();
}

}  // namespace

std::vector<Array> load_arrays(const Plan& plan, const Progress& progress) {
  int64_t total = 0;
  for (const ArrayPlan& planned : plan.arrays) total += planned.bytes();
  int64_t done = 0;
  std::vector<Array> arrays;
  for (const ArrayPlan& planned : plan.arrays) {
    const Array& array = arrays.emplace_back(planned.name, planned.dtype, planned.shape);
    const size_t parts = planned.pieces.size() + planned.widened.size();
    if (parts == 0) std::memset(array.data(), 0, array.bytes());
    for (size_t index = 0; index < parts; ++index) {
      uint8_t* to = array.data() + index * (array.bytes() / parts);
      if (planned.widened.empty()) {
        planned.pieces[index].read(to);
      } else {
        widen(planned.widened[index], reinterpret_cast<uint16_t*>(to));
      }
      done += static_cast<int64_t>(array.bytes() / parts);
      if (progress) progress(done, total);
    }
  }
  return arrays;
}

const void* host_address(const Array& array) { return array.data(); }

BoundBlock::BoundBlock(const Model& model, const MoeLayer& layer, std::span<const Array> arrays,
                       const AddressOf& address_of)
    : router_(model.router),
      experts_(with_set(model.experts, layer.experts)),
      shared_(with_set(model.shared, layer.shared)) {
  router_.num_experts = layer.experts.count;
  bind_router(router_, arrays, address_of);
  bind_experts(experts_, expert_projections_, arrays, "experts", address_of);
  bind_experts(shared_, shared_projections_, arrays, "shared", address_of);
  const Found gate = find(arrays, "shared_gate", address_of);
  block_.size = sizeof block_;
  block_.router = layer.has_router ? &router_ : nullptr;
  block_.experts = &experts_;
  block_.shared = shared_.num_experts == 0 ? nullptr : &shared_;
  block_.shared_gate = gate.data;
  block_.shared_gate_dtype = gate.dtype;
}

}  // namespace wd::checkpoint
