#include "checkpoint/family.h"

#include <fmt/core.h>

#include <algorithm>

namespace wd::checkpoint {
namespace {

// DeepSeek-V3's router, which many later models took.
RouterRule biased_sigmoid(float scale, int groups = 1, int kept_groups = 1) {
  return {.selection_bias = {"gate.e_score_correction_bias"},
          .scoring = WD_SCORE_SIGMOID,
          .renormalize = Renormalize::kUnlessRefused,
          .grouping = Grouping::kTopTwoSum,
          .fp32_logits = true,
          .scale = scale,
          .groups = groups,
          .kept_groups = kept_groups};
}

Family like_deepseek_v3(const char* name, const Names& model_types, int dense_layers, const RouterRule& router) {
  return {.name = name,
          .model_types = model_types,
          .layers = LayerRule::kDenseFirst,
          .dense_layers = dense_layers,
          .router = router,
          .shared = {.name = "shared_experts", .count = 1}};
}

Family like_granite(const char* name, const Names& model_types, const SharedRule& shared) {
  return {.name = name,
          .model_types = model_types,
          .blocks = {"block_sparse_moe"},
          .width_key = "intermediate_size",
          .router = {.weights = {"router.layer.weight", "router.weight"}, .scoring = WD_SCORE_TOPK_SOFTMAX},
          .shared = shared};
}

constexpr SharedRule kQwenShared = {
    .name = "shared_expert", .width_key = "shared_expert_intermediate_size", .gate = "shared_expert_gate.weight"};

std::vector<Family> softmax_families() {
  return {
      {.name = "Qwen2-MoE",
       .model_types = {"qwen2_moe"},
       .layers = LayerRule::kSparseStep,
       .router = {.renormalize = Renormalize::kIfAsked},
       .shared = kQwenShared},
      {.name = "Qwen3-MoE",
       .model_types = {"qwen3_moe"},
       .layers = LayerRule::kSparseStep,
       .router = {.renormalize = Renormalize::kIfAsked}},
      {.name = "Qwen3-VL-MoE", .model_types = {"qwen3_vl_moe", "qwen3_vl_moe_text"}, .layers = LayerRule::kSparseStep},
      {.name = "Qwen3-Next",
       .model_types = {"qwen3_next"},
       .layers = LayerRule::kSparseStep,
       .router = {.renormalize = Renormalize::kUnlessRefused},
       .shared = kQwenShared},
      {.name = "Qwen3.5-MoE", .model_types = {"qwen3_5_moe", "qwen3_5_moe_text"}, .shared = kQwenShared},
      {.name = "Mixtral",
       .model_types = {"mixtral"},
       .blocks = {"block_sparse_moe", "mlp"},
       .width_key = "intermediate_size"},
      {.name = "OLMoE",
       .model_types = {"olmoe"},
       .width_key = "intermediate_size",
       .router = {.renormalize = Renormalize::kIfAsked}},
      like_granite("Granite MoE", {"granitemoe"}, {}),
      like_granite("Granite 4 MoE", {"granitemoehybrid", "granitemoeshared"},
                   {.name = "shared_mlp", .width_key = "shared_intermediate_size", .beside_block = true}),
      {.name = "DeepSeek-V2",
       .model_types = {"deepseek_v2"},
       .layers = LayerRule::kDenseFirst,
       .router = {.renormalize = Renormalize::kNever, .grouping = Grouping::kByMethod, .fp32_logits = true, .scale = 1},
       .shared = {.name = "shared_experts", .count = 2}},
      {.name = "gpt-oss",
       .model_types = {"gpt_oss"},
       .width_key = "intermediate_size",
       .router = {.weights = {"router.weight"}, .logit_bias = {"router.bias"}, .scoring = WD_SCORE_TOPK_SOFTMAX},
       .alpha = 1.702F,
       .beta = 1,
       .limit = 7,
       .expert_bias = true,
       .interleaved = true},
  };
}

std::vector<Family> other_families() {
  return {
      like_deepseek_v3("DeepSeek-V3", {"deepseek_v3", "deepseek_v32"}, 3, biased_sigmoid(2.5F, 8, 4)),
      like_deepseek_v3("Kimi K2", {"kimi_k2", "kimi_k25"}, 3, biased_sigmoid(2.5F, 8, 4)),
      like_deepseek_v3("GLM-4.5", {"glm4_moe"}, 1, biased_sigmoid(1)),
      like_deepseek_v3("GLM-4 MoE Lite", {"glm4_moe_lite"}, 1, biased_sigmoid(1.8F)),
      like_deepseek_v3("GLM-5", {"glm_moe_dsa"}, 3, biased_sigmoid(2.5F)),
      {.name = "DeepSeek-V4",
       .model_types = {"deepseek_v4"},
       .blocks = {"ffn", "mlp"},
       .layers = LayerRule::kHashFirst,
       .router = {.selection_bias = {"gate.bias", "gate.e_score_correction_bias"},
                  .scoring = WD_SCORE_SQRT_SOFTPLUS,
                  .scale = 1.5F},
       .shared = {.name = "shared_experts", .count = 1},
       .limit = 10},
      {.name = "MiniMax-M2",
       .model_types = {"minimax_m2"},
       .blocks = {"block_sparse_moe", "mlp"},
       .width_key = "intermediate_size",
       .router = {.selection_bias = {"e_score_correction_bias"}, .scoring = WD_SCORE_SIGMOID}},
      {.name = "Nemotron-H",
       .model_types = {"nemotron_h"},
       .blocks = {"mixer"},
       .layers = LayerRule::kHybrid,
       .router = biased_sigmoid(1),
       .shared = {.name = "shared_experts", .width_key = "moe_shared_expert_intermediate_size"},
       .activation_key = "mlp_hidden_act",
       .activation = "relu2"},
      {.name = "Llama 4",
       .model_types = {"llama4", "llama4_text"},
       .blocks = {"feed_forward"},
       .width_key = "intermediate_size",
       .layers = LayerRule::kInterleaved,
       .router = {.weights = {"router.weight"}, .scoring = WD_SCORE_SIGMOID, .renormalize = Renormalize::kNever},
       .shared = {.name = "shared_expert", .width_key = "intermediate_size"},
       .weight_on_input = true},
      {.name = "Gemma 4",
       .model_types = {"gemma4", "gemma4_text"},
       .blocks = {""},
       .router = {.weights = {}},
       .activation_key = "hidden_activation",
       .activation = "gelu_pytorch_tanh"},
  };
}

}  // namespace

std::span<const Family> all_families() {
  static const std::vector<Family> families = [] {
    std::vector<Family> all = softmax_families();
    for (const Family& family : other_families()) all.push_back(family);
    return all;
  }();
  return families;
}

const Family* find_family(std::string_view model_type) {
  for (const Family& family : all_families()) {
    if (std::ranges::find(family.model_types, model_type) != family.model_types.end()) return &family;
  }
  return nullptr;
}

std::vector<Site> sites_of(const Family& family, int layer) {
  std::vector<Site> sites;
  for (const std::string_view prefix : kLayerPrefixes) {
    const std::string start = fmt::format("{}{}.", prefix, layer);
    for (const std::string_view name : family.blocks) {
      const std::string block = name.empty() ? start : fmt::format("{}{}.", start, name);
      const std::string shared = fmt::format("{}{}.", family.shared.beside_block ? start : block, family.shared.name);
      sites.push_back({block, block + "experts.", family.shared.name.empty() ? "" : shared});
    }
  }
  return sites;
}

}  // namespace wd::checkpoint
