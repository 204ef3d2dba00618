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
          .shared = {.names = {"shared_experts"}, .count = 1}};
}

Family like_granite(const char* name, const Names& model_types, const SharedRule& shared) {
  return {.name = name,
          .model_types = model_types,
          .blocks = {"block_sparse_moe"},
          .width_key = "intermediate_size",
          .router = {.weights = {"router.layer.weight", "router.weight"}, .scoring = WD_SCORE_TOPK_SOFTMAX},
          .shared = shared};
}

SharedRule qwen_shared() {
  return {
      .names = {"shared_expert"}, .width_key = "shared_expert_intermediate_size", .gate = "shared_expert_gate.weight"};
}

std::vector<Family> qwen_families() {
  return {
      {.name = "Qwen2-MoE",
       .model_types = {"qwen2_moe"},
       .layers = LayerRule::kSparseStep,
       .router = {.renormalize = Renormalize::kIfAsked},
       .shared = qwen_shared()},
      {.name = "Qwen3-MoE",
       .model_types = {"qwen3_moe"},
       .layers = LayerRule::kSparseStep,
       .router = {.renormalize = Renormalize::kIfAsked}},
      {.name = "Qwen3-VL-MoE", .model_types = {"qwen3_vl_moe", "qwen3_vl_moe_text"}, .layers = LayerRule::kSparseStep},
      {.name = "Qwen3-Next",
       .model_types = {"qwen3_next"},
       .layers = LayerRule::kSparseStep,
       .router = {.renormalize = Renormalize::kUnlessRefused},
       .shared = qwen_shared()},
      {.name = "Qwen3.5-MoE", .model_types = {"qwen3_5_moe", "qwen3_5_moe_text"}, .shared = qwen_shared()},
      {.name = "Qwen4-Exp",
       .model_types = {"qwen4_exp", "qwen4_exp_text"},
       .router = {.renormalize = Renormalize::kUnlessRefused},
       .shared = qwen_shared()},
      {.name = "Qwen3-Omni",
       .model_types = {"qwen3_omni_moe", "qwen3_omni_moe_thinker", "qwen3_omni_moe_text"},
       .layer_prefix = "thinker.model.layers.",
       .layers = LayerRule::kSparseStep,
       .router = {.renormalize = Renormalize::kUnlessRefused}},
      {.name = "Qwen3-Omni's talker",
       .model_types = {"qwen3_omni_moe_talker_text"},
       .layer_prefix = "talker.model.layers.",
       .router = {.renormalize = Renormalize::kIfAsked},
       .shared = qwen_shared()},
  };
}

std::vector<Family> softmax_families() {
  return {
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
                   {.names = {"../shared_mlp"}, .width_key = "shared_intermediate_size"}),
      {.name = "DeepSeek-V2",
       .model_types = {"deepseek_v2"},
       .layers = LayerRule::kDenseFirst,
       .router = {.renormalize = Renormalize::kNever, .grouping = Grouping::kByMethod, .fp32_logits = true, .scale = 1},
       .shared = {.names = {"shared_experts"}, .count = 2}},
      {.name = "gpt-oss",
       .model_types = {"gpt_oss"},
       .width_key = "intermediate_size",
       .router = {.weights = {"router.weight"}, .logit_bias = {"router.bias"}, .scoring = WD_SCORE_TOPK_SOFTMAX},
       .alpha = 1.702F,
       .beta = 1,
       .limit = 7,
       .expert_bias = true,
       .interleaved = true},
      like_deepseek_v3("Mistral 4", {"mistral4"}, 0,
                       {.renormalize = Renormalize::kUnlessRefused, .grouping = Grouping::kTopTwoSum, .scale = 1}),
      {.name = "ERNIE 4.5",
       .model_types = {"ernie4_5_moe"},
       .layers = LayerRule::kRange,
       .router = {.selection_bias = {"moe_statics.e_score_correction_bias", "gate.moe_statics.e_score_correction_bias"},
                  .fp32_logits = true},
       .shared = {.names = {"shared_experts"}, .count = 2}},
      {.name = "Hunyuan",
       .model_types = {"hunyuan_v1_moe"},
       .width_key = "intermediate_size",
       .router = {.weights = {"gate.wg.weight"}, .fp32_logits = true},
       .shared = {.names = {"shared_mlp"}, .width_key = "intermediate_size"}},
      {.name = "Cohere2-MoE",
       .model_types = {"cohere2_moe"},
       .width_key = "intermediate_size",
       .layers = LayerRule::kDenseFirst,
       .router = {.scoring = WD_SCORE_TOPK_SOFTMAX,
                  .renormalize = Renormalize::kUnlessRefused,
                  .scoring_key = "expert_selection_fn"},
       .shared = {.names = {"shared_experts"}, .combination_key = "shared_expert_combination_strategy"}},
  };
}

std::vector<Family> selection_bias_families() {
  return {
      like_deepseek_v3("DeepSeek-V3", {"deepseek_v3", "deepseek_v32"}, 3, biased_sigmoid(2.5F, 8, 4)),
      like_deepseek_v3("Kimi K2", {"kimi_k2", "kimi_k25"}, 3, biased_sigmoid(2.5F, 8, 4)),
      like_deepseek_v3("GLM-4.5", {"glm4_moe"}, 1, biased_sigmoid(1)),
      like_deepseek_v3("GLM-4.5V", {"glm4v_moe", "glm4v_moe_text"}, 1, biased_sigmoid(1)),
      like_deepseek_v3("GLM-4 MoE Lite", {"glm4_moe_lite"}, 1, biased_sigmoid(1.8F)),
      like_deepseek_v3("GLM-5", {"glm_moe_dsa"}, 3, biased_sigmoid(2.5F)),
      {.name = "GLM-5.3",
       .model_types = {"glm5_next", "glm5_next_text"},
       .layers = LayerRule::kDenseFirst,
       .dense_layers = 3,
       .router = biased_sigmoid(2.5F),
       .shared = {.names = {"shared_experts"}, .count = 1},
       .limit = 10},
      {.name = "Kimi Linear",
       .model_types = {"kimi_linear"},
       .blocks = {"block_sparse_moe", "mlp"},
       .layers = LayerRule::kDenseFirst,
       .dense_layers = 1,
       .router = biased_sigmoid(2.446F),
       .shared = {.names = {"shared_experts"}, .count = 1}},
      {.name = "MiMo-V2",
       .model_types = {"mimo_v2_flash"},
       .layers = LayerRule::kDenseFirst,
       .dense_layers = 1,
       .router = biased_sigmoid(1)},
      {.name = "Hunyuan 3",
       .model_types = {"hy_v3"},
       .layers = LayerRule::kDenseFirst,
       .dense_layers = 1,
       .router = {.weights = {"router.gate.weight", "gate.weight"},
                  .selection_bias = {"expert_bias", "e_score_correction_bias"},
                  .scoring = WD_SCORE_SIGMOID,
                  .fp32_logits = true,
                  .scale = 2.826F,
                  .scale_key = "router_scaling_factor"},
       .shared = {.names = {"shared_mlp", "shared_experts"}, .count = 1}},
      {.name = "DeepSeek-V4",
       .model_types = {"deepseek_v4"},
       .blocks = {"ffn", "mlp"},
       .layers = LayerRule::kHashFirst,
       .router = {.selection_bias = {"gate.bias", "gate.e_score_correction_bias"},
                  .scoring = WD_SCORE_SQRT_SOFTPLUS,
                  .fp32_logits = true,  // as in DeepSeek's own code and vLLM; transformers rounds them
                  .scale = 1.5F},
       .shared = {.names = {"shared_experts"}, .count = 1},
       .limit = 10},
      {.name = "MiniMax-M2",
       .model_types = {"minimax_m2"},
       .blocks = {"block_sparse_moe", "mlp"},
       .width_key = "intermediate_size",
       .router = {.selection_bias = {"e_score_correction_bias"}, .scoring = WD_SCORE_SIGMOID}},
  };
}

std::vector<Family> other_families() {
  return {
      {.name = "MiniMax-M3",
       .model_types = {"minimax_m3_vl", "minimax_m3_vl_text"},
       .blocks = {"block_sparse_moe", "mlp"},
       .width_key = "intermediate_size",
       .layers = LayerRule::kDenseFirst,
       .router = {.selection_bias = {"e_score_correction_bias", "gate.e_score_correction_bias"},
                  .scoring = WD_SCORE_SIGMOID,
                  .scale = 2},
       .shared = {.names = {"shared_experts"}, .width_key = "shared_intermediate_size"},
       .activation_key = {},
       .alpha = 1.702F,
       .alpha_key = "swiglu_alpha",
       .beta = 1,
       .limit = 7},
      {.name = "Step-3.7",
       .model_types = {"step3p7", "step3p5"},
       .blocks = {"moe", "mlp"},
       .layers = LayerRule::kDenseFirst,
       .dense_layers = 3,
       .router = {.selection_bias = {"router_bias", "gate.e_score_correction_bias"},
                  .scoring = WD_SCORE_SIGMOID,
                  .scale = 1,
                  .scale_key = "moe_router_scaling_factor"},
       .shared = {.names = {"../share_expert", "../mlp.shared_experts"}, .width_key = "share_expert_dim"},
       .activation_key = {},
       .caps_by_layer = true},
      {.name = "LFM2-MoE",
       .model_types = {"lfm2_moe"},
       .blocks = {"feed_forward"},
       .layers = LayerRule::kDenseFirst,
       .dense_layers = 2,
       .router = {.selection_bias = {"expert_bias"},
                  .scoring = WD_SCORE_SIGMOID,
                  .renormalize = Renormalize::kUnlessRefused,
                  .scale = 1,
                  .bias_flag = "use_expert_bias"},
       .activation_key = {}},
      {.name = "Phi-MoE",
       .model_types = {"phimoe"},
       .blocks = {"block_sparse_moe", "mlp"},
       .width_key = "intermediate_size",
       .router = {.weights = {"gate.weight", "router.weight"},
                  .scoring = WD_SCORE_SPARSEMIXER,
                  .renormalize = Renormalize::kNever}},
      {.name = "Nemotron-H",
       .model_types = {"nemotron_h"},
       .blocks = {"mixer"},
       .layers = LayerRule::kHybrid,
       .router = biased_sigmoid(1),
       .shared = {.names = {"shared_experts"}, .width_key = "moe_shared_expert_intermediate_size"},
       .activation_key = "mlp_hidden_act",
       .activation = "relu2"},
      {.name = "Llama 4",
       .model_types = {"llama4", "llama4_text"},
       .blocks = {"feed_forward"},
       .width_key = "intermediate_size",
       .layers = LayerRule::kInterleaved,
       .router = {.weights = {"router.weight"}, .scoring = WD_SCORE_SIGMOID, .renormalize = Renormalize::kNever},
       .shared = {.names = {"shared_expert"}, .width_key = "intermediate_size"},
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
    std::vector<Family> all;
    for (const auto& part : {qwen_families(), softmax_families(), selection_bias_families(), other_families()}) {
      all.insert(all.end(), part.begin(), part.end());
    }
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
  Names prefixes(kLayerPrefixes.begin(), kLayerPrefixes.end());
  if (!family.layer_prefix.empty()) prefixes.insert(prefixes.begin(), family.layer_prefix);
  std::vector<Site> sites;
  for (const std::string_view prefix : prefixes) {
    const std::string start = fmt::format("{}{}.", prefix, layer);
    for (const std::string_view name : family.blocks) {
      const std::string block = name.empty() ? start : fmt::format("{}{}.", start, name);
      if (family.shared.names.empty()) sites.push_back({start, block, block + "experts.", ""});
      for (const std::string_view shared : family.shared.names) {
        const bool beside = shared.starts_with("../");
        sites.push_back({start, block, block + "experts.",
                         fmt::format("{}{}.", beside ? start : block, shared.substr(beside ? 3 : 0))});
      }
    }
  }
  return sites;
}

}  // namespace wd::checkpoint
