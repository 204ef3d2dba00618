#include "ops/moe/validate.h"

#include <cmath>

#include "base/error.h"
#include "ops/moe/routing.h"
#include "ops/tensors.h"

namespace wd {
namespace {

enum class Depth : uint8_t { kShape, kTensors };

Experts checked_experts(const wd_experts* pointer, const ExpertsNames& names, Depth depth) {
  const wd_experts given = read_sized(pointer, names.self);
  require_range(given.num_experts, 1, WD_MAX_EXPERTS, {names.self, "num_experts"});
  require_width(given.hidden, {names.self, "hidden"});
  require_width(given.intermediate, {names.self, "intermediate"});
  const FormatInfo& format = format_info(given.format);

  Experts experts{};
  experts.count = given.num_experts;
  experts.hidden = given.hidden;
  experts.intermediate = given.intermediate;
  experts.format = format.id;
  experts.activation = checked_activation(given.activation, given.alpha, given.beta, given.limit, names.self);
  experts.weight_on_input = given.weight_on_input != 0;
  if (depth == Depth::kShape) return experts;

  const MatrixShape inward{format, given.group_size, given.intermediate, given.hidden, NeuronAxis::kRows};
  const MatrixShape outward{format, given.group_size, given.hidden, given.intermediate, NeuronAxis::kColumns};
  if (experts.activation.gated()) {
    experts.gate = checked_matrix(given.gate, inward, names.gate);
  } else {
    require(given.gate == nullptr, "{} is set, but the activation has no gate", names.gate);
  }
  experts.up = checked_matrix(given.up, inward, names.up);
  experts.down = checked_matrix(given.down, outward, names.down);
  require(!experts.activation.gated() || experts.gate.scale_dtype == experts.up.scale_dtype,
          "{}.scale_dtype and {}.scale_dtype differ", names.gate, names.up);
  experts.expert_map = optional_array(given.expert_map, {names.self, "expert_map"});
  experts.expert_map_size = given.expert_map_size;
  if (given.expert_map != nullptr) require_range(given.expert_map_size, 1, kMaxTokens, {names.self, "expert_map_size"});
  return experts;
}

void add_groups(Router& router, const wd_router& given) {
  require_range(given.num_groups, 0, kMaxGroups, {"router", "num_groups"});
  require_known(given.group_score, WD_GROUP_TOP2_SUM, {"router", "group_score"});
  router.groups = router.kept_groups = 1;
  router.group_score = static_cast<wd_group_score>(given.group_score);
  if (given.num_groups <= 1) return;
  require_multiple(given.num_experts, given.num_groups, {"router", "num_experts"});
  require_range(given.kept_groups, 1, given.num_groups, {"router", "kept_groups"});
  require(router.group_score == WD_GROUP_MAX || given.num_experts >= 2 * given.num_groups,
          "router.group_score sums the best two, but each group has one expert");
  router.groups = given.num_groups;
  router.kept_groups = given.kept_groups;
}

Router checked_router(const wd_router* pointer) {
  const wd_router given = read_sized(pointer, "router");
  require_range(given.num_experts, 1, WD_MAX_EXPERTS, {"router", "num_experts"});
  require_known(given.scoring, WD_SCORE_SPARSEMIXER, {"router", "scoring"});
  require(std::isfinite(given.scale), "router.scale is {}; it must be finite", given.scale);

  Router router{};
  router.experts = given.num_experts;
  router.hidden = given.hidden;
  if (given.weights != nullptr) {
    require_width(given.hidden, {"router", "hidden"});
    router.weights = checked_rows(given.weights, given.row_stride, bf16_by_default(given.dtype, {"router", "dtype"}),
                                  given.hidden, {"router", "weights"}, "row_stride");
  }
  router.logit_dtype = f32_by_default(given.logit_dtype, {"router", "logit_dtype"});
  router.logit_bias = optional_array(given.logit_bias, {"router", "logit_bias"});
  router.selection_bias = optional_array(given.selection_bias, {"router", "selection_bias"});
  router.scoring = static_cast<wd_scoring>(given.scoring);
  router.renormalize = given.renormalize != 0;
  router.scale = given.scale == 0 ? 1 : given.scale;
  router.jitter = checked_epsilon(given.jitter, {"router", "jitter"});
  add_groups(router, given);
  require(router.scoring != WD_SCORE_SPARSEMIXER || (router.selection_bias == nullptr && router.groups == 1),
          "router.scoring is SparseMixer, which takes no selection_bias and no groups");
  require(router.scoring != WD_SCORE_TOPK_SOFTMAX || ranks_logits(router),
          "router.scoring has no scores before the choice, so it takes no selection_bias and no summed group_score");
  return router;
}

void check_router_fits(const Router& router, const Experts& experts) {
  const int64_t ids = experts.expert_map != nullptr ? experts.expert_map_size : experts.count;
  require(router.experts == ids, "router.num_experts is {}, but the experts take {} ids", router.experts, ids);
  require(router.weights.data == nullptr || router.hidden == experts.hidden,
          "router.hidden is {}, but experts.hidden is {}", router.hidden, experts.hidden);
}

Block checked_block_to(const wd_block* pointer, Depth depth) {
  const wd_block given = read_sized(pointer, "block");
  Block block;
  if (given.router != nullptr) block.router = checked_router(given.router);
  if (given.experts != nullptr || given.router == nullptr || given.shared != nullptr) {
    block.experts = checked_experts(given.experts, kRoutedNames, depth);
  }
  if (block.router && block.experts && depth == Depth::kTensors) check_router_fits(*block.router, *block.experts);
  if (given.shared != nullptr) {
    const Experts shared = checked_experts(given.shared, kSharedNames, depth);
    require(shared.count == 1, "shared.num_experts is {}; join shared experts into one along I", shared.count);
    require(shared.hidden == block.hidden(), "shared.hidden is {}, but experts.hidden is {}", shared.hidden,
            block.hidden());
    block.shared = shared;
  }
  if (given.shared_gate != nullptr) {
    require(given.shared != nullptr, "block.shared_gate is set, but block.shared is null");
    block.shared_gate =
        checked_rows(given.shared_gate, 0, bf16_by_default(given.shared_gate_dtype, {"block", "shared_gate_dtype"}),
                     block.hidden(), {"block", "shared_gate"}, "");
  }
  return block;
}

void add_routing(Batch& batch, const wd_batch& given, bool may_be_null) {
  if (given.ids != nullptr || !may_be_null) {
    const wd_dtype dtype = checked_dtype(given.ids_dtype, {WD_I32, WD_I64}, {"batch", "ids_dtype"});
    batch.ids = checked_rows(given.ids, given.ids_stride, dtype, given.top_k, {"batch", "ids"}, "ids_stride");
  }
  if (given.routing_weights != nullptr || !may_be_null) {
    const wd_dtype dtype = f32_by_default(given.routing_weights_dtype, {"batch", "routing_weights_dtype"});
    batch.routing_weights = checked_rows(given.routing_weights, given.routing_weights_stride, dtype, given.top_k,
                                         {"batch", "routing_weights"}, "routing_weights_stride");
  }
}

// In place is safe because a token's x is read in full before its y is written. So are columns of one wider tensor.
void check_overlap(const Batch& batch, int hidden) {
  const bool same = batch.x.data == batch.y.data && batch.x.stride == batch.y.stride;
  require(same || !overlap({batch.x, batch.tokens, hidden, {}}, {batch.y, batch.tokens, hidden, {}}),
          "batch.y overlaps batch.x without being the same tensor");
}

}  // namespace

Block checked_block_shape(const wd_block* block) { return checked_block_to(block, Depth::kShape); }
Block checked_block(const wd_block* block) { return checked_block_to(block, Depth::kTensors); }

void check_batch_shape(int64_t tokens, int32_t top_k) {
  require_range(tokens, 0, kMaxTokens, {"batch", "tokens"});
  require_range(top_k, 1, WD_MAX_TOP_K, {"batch", "top_k"});
}

Batch checked_batch(const wd_batch* pointer, const Block& block) {
  const wd_batch given = read_sized(pointer, "batch");
  check_batch_shape(given.tokens, given.top_k);
  Batch batch{};
  batch.tokens = given.tokens;
  batch.top_k = given.top_k;
  if (block.router) {
    const int candidates = block.router->experts / block.router->groups * block.router->kept_groups;
    require(given.top_k <= candidates, "batch.top_k is {}, but the router chooses among {} experts", given.top_k,
            candidates);
  }
  if (given.tokens == 0) return batch;

  if (given.logits != nullptr) {
    if (!block.router) fail(ErrorKind::kInvalidArgument, "batch.logits is set, but there is no router");
    batch.logits =
        checked_rows(given.logits, given.logits_stride, f32_by_default(given.logits_dtype, {"batch", "logits_dtype"}),
                     block.router->experts, {"batch", "logits"}, "logits_stride");
  } else if (block.router) {
    require(block.router->weights.data != nullptr, "router.weights and batch.logits are both null");
  }
  add_routing(batch, given, block.router && block.experts);
  if (block.experts || given.logits == nullptr) {
    batch.x = checked_rows(given.x, given.x_stride, bf16_by_default(given.x_dtype, {"batch", "x_dtype"}),
                           block.hidden(), {"batch", "x"}, "x_stride");
  }
  if (block.experts) {
    batch.y = checked_rows(given.y, given.y_stride, bf16_by_default(given.y_dtype, {"batch", "y_dtype"}),
                           block.hidden(), {"batch", "y"}, "y_stride");
    check_overlap(batch, block.hidden());
  }
  return batch;
}

}  // namespace wd
