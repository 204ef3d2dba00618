#include "support/layer.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "support/random.h"
#include "support/text.h"

namespace wd::test {
namespace {

constexpr float kUnitVariance = 1.732F;  // the bound of a uniform distribution

Rows allocate_rows(Buffers& buffers, int rows, int columns, wd_dtype dtype, int padding, int offset) {
  if (rows == 0 || columns == 0) return {nullptr, 0, dtype};
  const int64_t bytes = dtype_bytes(dtype);
  const int64_t stride = (columns + padding) * bytes;
  return {buffers.add((rows - 1) * stride + (offset + columns) * bytes) + offset * bytes, stride, dtype};
}

void fill_uniform(const Rows& rows, int count, int columns, float bound, wd_dtype rounding, Random& random) {
  for (int row = 0; row < count; ++row) {
    for (int k = 0; k < columns; ++k) rows.store(row, k, round_to(random.between(-bound, bound), rounding));
  }
}

float* random_floats(Buffers& buffers, int count, float bound, Random& random) {
  const Rows row = allocate_rows(buffers, 1, count, WD_F32, 0, 0);
  fill_uniform(row, 1, count, bound, WD_F32, random);
  return row.row<float>(0);
}

std::vector<int> shuffled(int count, Random& random) {
  std::vector<int> order(count);
  std::iota(order.begin(), order.end(), 0);
  for (int last = count - 1; last > 0; --last) std::swap(order[last], order[random.below(last + 1)]);
  return order;
}

Tokens allocate_tokens(const TokensSpec& spec, int hidden, int logit_count, bool has_y) {
  Tokens tokens;
  tokens.spec = spec;
  tokens.hidden = hidden;
  tokens.logit_count = logit_count;
  const auto rows = [&](int columns, wd_dtype dtype) {
    return allocate_rows(tokens.buffers, spec.count, columns, dtype, spec.padding, spec.offset);
  };
  tokens.x = rows(hidden, spec.x_dtype);
  tokens.logits = rows(logit_count, spec.logits_dtype);
  tokens.ids = rows(spec.top_k, spec.ids_dtype);
  tokens.weights = rows(spec.top_k, spec.weights_dtype);
  tokens.y = rows(has_y ? hidden : 0, spec.y_dtype);
  return tokens;
}

void fill_logits(const Tokens& tokens, int token, Random& random) {
  const int count = tokens.logit_count;
  const int step = std::max(1, 256 / count);
  const std::vector<int> order = shuffled(count + count / 4, random);
  for (int expert = 0; expert < count; ++expert) {
    const int sixty_fourths = step * (2 * order[expert] - count - count / 2);
    tokens.logits.store(token, expert, static_cast<float>(sixty_fourths) / 64);
  }
}

void fill_routing(const Tokens& tokens, int token, int id_count, Random& random) {
  const std::vector<int> order = shuffled(id_count, random);
  for (int slot = 0; slot < tokens.spec.top_k; ++slot) {
    tokens.ids.store_id(token, slot, order[slot % id_count]);
    tokens.weights.store(token, slot, random.between(0.25F, 1));
  }
}

int32_t public_dtype(wd_dtype dtype, wd_dtype usual) { return dtype == usual ? WD_DTYPE_DEFAULT : dtype; }

int64_t public_stride(const Rows& rows, int columns) {
  return rows.stride == int64_t{columns} * dtype_bytes(rows.dtype) ? 0 : rows.stride;
}

wd_experts experts_view(const TestExperts& experts, std::array<wd_projection, 3>& projections,
                        const Relocate& relocate) {
  const ExpertsSpec& spec = experts.spec;
  projections = {experts.gate.view(relocate), experts.up.view(relocate), experts.down.view(relocate)};
  return {.size = sizeof(wd_experts),
          .num_experts = spec.experts,
          .hidden = spec.hidden,
          .intermediate = spec.intermediate,
          .format = spec.format,
          .group_size = spec.group_size,
          .activation = spec.activation,
          .alpha = spec.alpha,
          .beta = spec.beta,
          .limit = spec.limit,
          .weight_on_input = spec.weight_on_input ? 1 : 0,
          .gate = experts.gate.rows == 0 ? nullptr : projections.data(),
          .up = &projections[1],
          .down = &projections[2],
          .expert_map = nullptr,
          .expert_map_size = 0};
}

wd_router router_view(const Layer& layer, const RouterSpec& spec, const Relocate& relocate) {
  return {.size = sizeof(wd_router),
          .num_experts = spec.experts,
          .hidden = spec.hidden,
          .weights = relocate(layer.router_weights.data),
          .row_stride = public_stride(layer.router_weights, spec.hidden),
          .dtype = public_dtype(spec.dtype, WD_BF16),
          .logit_dtype = spec.logit_dtype,
          .logit_bias = reinterpret_cast<const float*>(relocate(layer.logit_bias)),
          .selection_bias = reinterpret_cast<const float*>(relocate(layer.selection_bias)),
          .scoring = spec.scoring,
          .renormalize = spec.renormalize ? 1 : 0,
          .scale = spec.scale,
          .num_groups = spec.groups,
          .kept_groups = spec.kept_groups,
          .group_score = spec.group_score,
          .jitter = spec.jitter,
          .reserved = 0};
}

}  // namespace

Layer::Layer(const TestExperts& routed) : experts(routed), buffers(routed.buffers) {}

void Layer::add_router(const RouterSpec& spec) {
  router = spec;
  Random random(spec.experts);
  router_weights = allocate_rows(buffers, spec.experts, spec.hidden, spec.dtype, spec.padding, spec.padding);
  const float bound = kUnitVariance / std::sqrt(static_cast<float>(std::max(spec.hidden, 1)));
  fill_uniform(router_weights, spec.experts, spec.hidden, bound, WD_F32, random);
  if (spec.logit_bias) logit_bias = random_floats(buffers, spec.experts, 1, random);
  if (spec.selection_bias) selection_bias = random_floats(buffers, spec.experts, 0.2F, random);
}

void Layer::add_shared(const TestExperts& expert) {
  shared = expert;
  buffers.share(expert.buffers);
}

void Layer::add_shared_gate(wd_dtype dtype) {
  Random random(hidden());
  shared_gate = allocate_rows(buffers, 1, hidden(), dtype, 0, 0);
  fill_uniform(shared_gate, 1, hidden(), kUnitVariance / std::sqrt(static_cast<float>(hidden())), WD_F32, random);
}

void Layer::add_expert_map(const std::vector<int32_t>& map) {
  expert_map = {reinterpret_cast<int32_t*>(buffers.add(map.size() * sizeof(int32_t))), map.size()};
  std::ranges::copy(map, expert_map.begin());
}

int Layer::hidden() const { return experts ? experts->spec.hidden : router.value_or(RouterSpec{}).hidden; }

int Layer::id_count() const {
  if (!expert_map.empty()) return static_cast<int>(expert_map.size());
  return experts ? experts->spec.experts : router.value_or(RouterSpec{}).experts;
}

void Tokens::set_ids(int token, const std::vector<int64_t>& values) const {
  for (size_t slot = 0; slot < values.size(); ++slot) {
    std::memcpy(ids.at(token, static_cast<int64_t>(slot)), &values[slot], dtype_bytes(ids.dtype));
  }
}

std::vector<int64_t> Tokens::ids_of(int token) const {
  std::vector<int64_t> values(spec.top_k);
  for (int slot = 0; slot < spec.top_k; ++slot) values[slot] = ids.load_id(token, slot);
  return values;
}

wd_batch Tokens::view(const Relocate& relocate) const {
  return {.size = sizeof(wd_batch),
          .tokens = spec.count,
          .top_k = spec.top_k,
          .x_dtype = public_dtype(x.dtype, WD_BF16),
          .x = relocate(x.data),
          .x_stride = public_stride(x, hidden),
          .ids = relocate(ids.data),
          .ids_stride = public_stride(ids, spec.top_k),
          .routing_weights = relocate(weights.data),
          .routing_weights_stride = public_stride(weights, spec.top_k),
          .ids_dtype = public_dtype(ids.dtype, WD_I32),
          .routing_weights_dtype = public_dtype(weights.dtype, WD_F32),
          .y = relocate(y.data),
          .y_stride = public_stride(y, hidden),
          .y_dtype = public_dtype(y.dtype, WD_BF16),
          .logits_dtype = public_dtype(logits.dtype, WD_F32),
          .logits = relocate(logits.data),
          .logits_stride = public_stride(logits, logit_count)};
}

void fill_row(const Rows& rows, int index, int columns, float value) {
  for (int column = 0; column < columns; ++column) rows.store(index, column, value);
}

std::vector<double> row_of(const Rows& rows, int index, int columns) {
  std::vector<double> values(columns);
  for (int column = 0; column < columns; ++column) values[column] = rows.load(index, column);
  return values;
}

Tokens random_tokens(const Layer& layer, const TokensSpec& spec) {
  const int logit_count = layer.router && layer.router->hidden == 0 ? layer.router->experts : 0;
  Tokens tokens = allocate_tokens(spec, layer.hidden(), logit_count, layer.experts.has_value());
  Random random(spec.seed + 1000);
  fill_uniform(tokens.x, spec.count, tokens.hidden, kUnitVariance, WD_BF16, random);
  for (int token = 0; token < spec.count; ++token) {
    if (logit_count != 0) fill_logits(tokens, token, random);
    if (!layer.router) fill_routing(tokens, token, layer.id_count(), random);
  }
  return tokens;
}

Tokens pick(const Tokens& tokens, const std::vector<int>& indices) {
  TokensSpec spec = tokens.spec;
  spec.count = static_cast<int>(indices.size());
  Tokens picked = allocate_tokens(spec, tokens.hidden, tokens.logit_count, tokens.y.data != nullptr);
  const auto copy = [&](Rows Tokens::* tensor, size_t columns) {
    const Rows& from = tokens.*tensor;
    if (from.data == nullptr) return;
    for (int token = 0; token < spec.count; ++token) {
      std::memcpy((picked.*tensor).at(token, 0), from.at(indices[token], 0), columns * dtype_bytes(from.dtype));
    }
  };
  copy(&Tokens::x, tokens.hidden);
  copy(&Tokens::logits, tokens.logit_count);
  copy(&Tokens::ids, spec.top_k);
  copy(&Tokens::weights, spec.top_k);
  return picked;
}

Tokens clone(const Tokens& tokens) {
  std::vector<int> all(tokens.spec.count);
  std::iota(all.begin(), all.end(), 0);
  return pick(tokens, all);
}

Layer whole_block(const ExpertsSpec& routed, wd_format shared_format) {
  ExpertsSpec spec = routed;
  spec.hidden = width_for(shared_format, width_for(spec.format, spec.hidden));
  Layer layer(spec);
  layer.add_router({.experts = spec.experts, .hidden = spec.hidden, .renormalize = true});
  layer.add_shared(random_experts({.format = shared_format,
                                   .experts = 1,
                                   .hidden = spec.hidden,
                                   .intermediate = 72,
                                   .limit = spec.limit,
                                   .seed = 2}));
  layer.add_shared_gate(WD_BF16);
  return layer;
}

std::string describe(const Layer& layer, const Tokens& tokens) {
  const TokensSpec& spec = tokens.spec;
  std::string out = text("T=", spec.count, " k=", spec.top_k);
  if (spec.x_dtype != WD_BF16) out += text(" x=", dtype_name(spec.x_dtype));
  if (spec.y_dtype != WD_BF16) out += text(" y=", dtype_name(spec.y_dtype));
  if (spec.padding != 0 || spec.offset != 0) out += text(" padding=", spec.padding, " offset=", spec.offset);
  if (layer.experts) {
    out += ", " + describe(layer.experts->spec);
    if (layer.experts->up.shard_offset != 0) out += text(" shard_offset=", layer.experts->up.shard_offset);
  }
  if (layer.shared) out += ", shared " + describe(layer.shared->spec);
  if (layer.router) {
    const RouterSpec& router = *layer.router;
    out += text(", router E=", router.experts, " H=", router.hidden, " ", dtype_name(router.dtype),
                " scoring=", router.scoring, " groups=", router.kept_groups, "/", router.groups,
                router.selection_bias ? " selection_bias" : "");
  }
  return out;
}

LayerView::LayerView(const Layer& layer, const Relocate& relocate) {
  block.size = sizeof block;
  if (layer.router) {
    router = router_view(layer, *layer.router, relocate);
    block.router = &router;
  }
  if (layer.experts) {
    experts = experts_view(*layer.experts, projections, relocate);
    experts.expert_map = reinterpret_cast<const int32_t*>(relocate(layer.expert_map.data()));
    experts.expert_map_size = static_cast<int64_t>(layer.expert_map.size());
    block.experts = &experts;
  }
  if (layer.shared) {
    shared = experts_view(*layer.shared, shared_projections, relocate);
    block.shared = &shared;
  }
  block.shared_gate = relocate(layer.shared_gate.data);
  block.shared_gate_dtype = public_dtype(layer.shared_gate.dtype, WD_BF16);
}

}  // namespace wd::test
