#include "survey.h"

#include <warpdecode/quantize.h>

#include <algorithm>
#include <optional>

#include "checkpoint/plan.h"
#include "messages.h"
#include "progress.h"

namespace wd::cli {
namespace {

using checkpoint::Model;
using checkpoint::MoeLayer;

constexpr int64_t kBf16Bytes = 2;
constexpr int64_t kFloatBytes = 4;

int64_t matrix_bytes(int rows, int columns, const checkpoint::Quantization& quantization) {
  const wd_matrices matrix{.size = sizeof matrix,
                           .num_experts = 1,
                           .rows = rows,
                           .columns = columns,
                           .format = quantization.format,
                           .group_size = quantization.group_size,
                           .is_down = 0};
  wd_layout layout{};
  layout.size = sizeof layout;
  const bool is_int4 = quantization.group_size != 0;  // its checkpoints have 16-bit scales
  check(wd_quantized_layout(&matrix, is_int4 ? WD_BF16 : WD_DTYPE_DEFAULT, &layout));
  return layout.weight_bytes + layout.scale_bytes + layout.zero_point_bytes + layout.global_scale_bytes;
}

int64_t expert_bytes(const wd_experts& rules, const checkpoint::ExpertSet& set, bool biased) {
  const int64_t inward = rules.activation == WD_RELU2 ? 1 : 2;
  return inward * matrix_bytes(set.width, rules.hidden, set.quantization) +
         matrix_bytes(rules.hidden, set.width, set.quantization) +
         (biased ? (inward * set.width + rules.hidden) * kBf16Bytes : 0);
}

TokenBytes bytes_by_config(const Model& model, const MoeLayer& layer) {
  TokenBytes bytes;
  bytes.experts = layer.top_k * expert_bytes(model.experts, layer.experts, model.has_expert_bias);
  if (layer.shared.count != 0) bytes.shared = expert_bytes(model.shared, layer.shared, false);
  if (model.has_shared_gate || model.averages_shared) bytes.shared += model.shared.hidden * kBf16Bytes;
  const int biases = (model.has_logit_bias ? 1 : 0) + (model.has_selection_bias ? 1 : 0);
  if (layer.has_router) bytes.router = layer.experts.count * (model.router.hidden * kBf16Bytes + biases * kFloatBytes);
  return bytes;
}

TokenBytes bytes_by_tensors(const checkpoint::LayerPlan& plan) {
  TokenBytes bytes;
  for (const checkpoint::ArrayPlan& array : plan.arrays) {
    const int64_t size = array.bytes();
    if (array.name.starts_with("experts")) bytes.experts += size / plan.layer.experts.count * plan.layer.top_k;
    if (array.name.starts_with("shared")) bytes.shared += size;
    if (array.name.starts_with("router")) bytes.router += size;
  }
  return bytes;
}

LayerGroup& group_for(std::vector<LayerGroup>& groups, const Model& model, const MoeLayer& layer) {
  const auto found = std::ranges::find_if(groups, [&](const LayerGroup& group) {
    const MoeLayer& first = group.layers.front();
    return first.experts == layer.experts && first.shared == layer.shared && first.top_k == layer.top_k &&
           first.has_router == layer.has_router;
  });
  LayerGroup& group =
      found != groups.end() ? *found : groups.emplace_back(LayerGroup{{}, bytes_by_config(model, layer), {}});
  group.layers.push_back(layer);
  return group;
}

}  // namespace

Survey survey(const std::filesystem::path& path) {
  Survey found;
  found.model = checkpoint::read_model(path);
  const Model& model = found.model;
  std::optional<checkpoint::Checkpoint> tensors;
  if (checkpoint::folder_of(path) == path) tensors.emplace(path);
  Progress progress("checking the layers");
  for (const MoeLayer& layer : model.moe_layers) {
    progress.show(layer.index, model.layers);
    if (!tensors || !checkpoint::has_layer(model, *tensors, layer.index)) {
      if (layer.experts.doubt.empty() && layer.shared.doubt.empty()) group_for(found.groups, model, layer);
      continue;
    }
    const checkpoint::LayerPlan plan = checkpoint::plan_layer(model, *tensors, layer.index);
    LayerGroup& group = group_for(found.groups, model, plan.layer);
    group.bytes = bytes_by_tensors(plan);
    if (group.notices.empty()) group.notices = plan.notices;
    found.checked.push_back(layer);
  }
  if (found.groups.empty()) model.moe_layers.front().require_formats();
  return found;
}

}  // namespace wd::cli
