#include "checkpoint/model.h"

#include <map>

#include "refusal.h"

namespace wd::checkpoint {
namespace {

// Later keys replace earlier ones, as in Python.
Model model(const std::string& type, const std::string& more = "", const std::string& quant_file = "") {
  return parse_model(fmt::format(R"({{"model_type":"{}","hidden_size":256,"intermediate_size":64,"num_experts":16,
      "moe_intermediate_size":128,"num_experts_per_tok":2,"num_hidden_layers":6,"shared_expert_intermediate_size":32,
      "moe_shared_expert_intermediate_size":32{}{}}})",
                                 type, more.empty() ? "" : ",", more),
                     quant_file);
}

std::string moe_layers(const std::string& type, const std::string& more) {
  return to_ranges(model(type, more).moe_layers);
}

Model quantized(const std::string& config) { return model("qwen2_moe", R"("quantization_config":{)" + config + "}"); }

std::string compressed(const std::string& weights, const std::string& more = "") {
  return R"("quant_method":"compressed-tensors","config_groups":{"g":{"targets":["Linear"],"weights":{)" + weights +
         "}}}" + more;
}

// "EXPERTS/SHARED" for layers 0 and 1.
std::string formats(const Model& found) {
  std::string text;
  for (const int index : {0, 1}) {
    text += to_text(found.moe_layer(index).experts.quantization) + "/" +
            to_text(found.moe_layer(index).shared.quantization) + " ";
  }
  return text;
}

TEST(Model, FindsTheMoeLayersByEachFamilysRule) {
  EXPECT_EQ(moe_layers("qwen3_moe", R"("decoder_sparse_step":2,"mlp_only_layers":[3])"), "1, 5");
  EXPECT_EQ(moe_layers("deepseek_v3", ""), "3-5");
  EXPECT_EQ(moe_layers("deepseek_v2", R"("first_k_dense_replace":1,"moe_layer_freq":2)"), "2, 4");
  EXPECT_EQ(moe_layers("glm_moe_dsa", R"("num_hidden_layers":2,"mlp_layer_types":["sparse","dense"])"), "0");
  EXPECT_EQ(moe_layers("llama4_text", R"("interleave_moe_layer_step":3)"), "2, 5");
  EXPECT_EQ(moe_layers("llama4_text", R"("moe_layers":[0,1,4])"), "0-1, 4");
  EXPECT_EQ(moe_layers("nemotron_h", R"("hybrid_override_pattern":"ME*E-E")"), "1, 3, 5");
  EXPECT_EQ(moe_layers("mimo_v2_flash", R"("moe_layer_freq":[0,1,0,0,1,1])"), "1, 4-5");
  EXPECT_EQ(moe_layers("step3p5", R"("share_expert_dim":8,"moe_layers_enum":"1, 2,14")"), "1-2");
  EXPECT_EQ(moe_layers("ernie4_5_moe", R"("moe_layer_interval":2,"moe_layer_end_index":4)"), "1, 3");
  const Model hashed = model("deepseek_v4", R"("num_hash_layers":1)");
  EXPECT_FALSE(hashed.moe_layer(0).has_router);
  EXPECT_TRUE(hashed.moe_layer(1).has_router);
}

TEST(Model, TakesItsFamilysDefaults) {
  EXPECT_EQ(model("qwen3_moe").router.renormalize, 0);
  EXPECT_EQ(model("qwen3_next").router.renormalize, 1);
  EXPECT_EQ(model("deepseek_v2").shared.intermediate, 256);
  const wd_router router = model("deepseek_v3").router;
  EXPECT_EQ(std::tuple(router.scale, router.num_groups, router.kept_groups), std::tuple(2.5F, 8, 4));
  EXPECT_EQ(model("deepseek_v4").router.logit_dtype, WD_F32);
  const wd_experts experts = model("gpt_oss", R"("hidden_act":"silu")").experts;
  EXPECT_EQ(std::tuple(experts.alpha, experts.beta, experts.limit), std::tuple(1.702F, 1.0F, 7.0F));
}

TEST(Model, RefusesByNameWhatItCannotHonour) {
  const std::map<std::string, std::string> causes = {
      {R"("hidden_act":"relu")", R"(hidden_act is "relu")"},
      {R"("scoring_func":"tanh")", R"(scoring_func is "tanh")"},
      {R"("topk_method":"greedy")", R"(topk_method is "greedy")"},
      {R"("hidden_size":null)", "hidden_size is missing"},
      {R"("hidden_size":"256")", "must be a whole number"},
      {R"("hidden_size":100)", "multiple of 8"},
      {R"("num_experts":1025)", "from 1 to 1024"},
      {R"("n_routed_experts":8)", "n_routed_experts is 8; num_experts is 16"},
      {R"("num_experts_per_tok":17)", "from 1 to 16"},
      {R"("n_group":3)", "n_group is 3"},
      {R"("num_experts_per_tok":9)", "4 of 8 groups cannot supply 9"},
      {R"("routed_scaling_factor":0)", "routed_scaling_factor is 0"},
      {R"("routed_scaling_factor":NaN)", "routed_scaling_factor is"},
      {R"("norm_topk_prob":"no")", "true or false"},
      {R"("first_k_dense_replace":6)", "no MoE layer"},
      {R"("mlp_layer_types":["sparse"])", "each of 6 layers"},
      {R"("text_config":[])", "must be an object"},
  };
  for (const auto& cause : causes) EXPECT_THAT([&] { model("deepseek_v3", cause.first); }, refused_with(cause.second));
}

TEST(Model, RefusesFormatsThatItLacks) {
  const std::map<std::string, std::string> causes = {
      {R"("quant_method":"bitsandbytes")", "bitsandbytes"},
      {R"("quant_method":"gptq","bits":4,"checkpoint_format":"marlin")", "marlin"},
      {R"("quant_method":"awq","bits":4,"version":"gemv")", "gemv"},
      {R"("quant_algo":"NVFP4_AWQ")", "NVFP4_AWQ"},
      {R"("quant_method":"quark","algo_config":[{"name":"rotation","r4":true}])", "rotated"},
      {compressed(R"("num_bits":4)", R"(,"transform_config":{"config_groups":{"u":{}}})"), "rotated"},
      {compressed(R"("num_bits":4)", R"(,"ignore":["re:(a"])"), "regular expression"},
  };
  for (const auto& cause : causes) {
    EXPECT_THAT([&] { quantized(cause.first).moe_layer(0).require_formats(); }, refused_with(cause.second));
  }
}

TEST(Model, KnowsWhatWillBeWidened) {
  const std::map<std::string, std::string> obstacles = {
      {R"("quant_method":"fp8","weight_block_size":[64,32])", "a scale for each 64 x 32"},
      {R"("quant_method":"fp8","fmt":"e5m2")", "E5M2 codes"},
      {R"("quant_method":"gptq","bits":8)", "8-bit integers"},
      {R"("quant_method":"gptq","bits":4,"desc_act":true)", "weights reordered by activation"},
      {R"("quant_method":"awq","bits":4,"group_size":48)", "a scale for each 1 x 48"},
      {compressed(R"("num_bits":4,"actorder":"group")"), "weights reordered by activation"},
  };
  for (const auto& [config, obstacle] : obstacles) {
    const ExpertSet experts = quantized(config).moe_layer(0).experts;
    EXPECT_EQ(experts.widened, obstacle);
    EXPECT_EQ(experts.quantization.format, WD_FORMAT_BF16);
  }
}

TEST(Model, FindsTheFormatOfEachLayerAndOfItsSharedExpert) {
  EXPECT_EQ(formats(quantized(R"("quant_method":"fp8","ignored_layers":["gate","model.layers.1","layers.0.mlp.exp"])")),
            "fp8-tensor/fp8-tensor bf16/bf16 ");
  EXPECT_EQ(formats(quantized(R"("quant_method":"mxfp4","modules_to_not_convert":["model.layers.*.shared_expert"])")),
            "mxfp4/bf16 mxfp4/bf16 ");
  EXPECT_EQ(formats(quantized(R"("quant_method":"gptq","bits":4,"group_size":-1,
                                 "dynamic":{"-:.*shared":{},"+:.*\\.1\\.mlp":{"group_size":64,"sym":false}})")),
            "int4 (one group a row)/bf16 int4-zp (group 64)/bf16 ");
  EXPECT_EQ(formats(model("qwen2_moe", "", R"({"quantization":{"quant_algo":"MIXED_PRECISION","quantized_layers":{
      "model.language_model.layers.0.mlp.experts":{"quant_algo":"W4A16_NVFP4","group_size":16},
      "model.layers.1.mlp.shared_expert.down_proj":{"quant_algo":"FP8"},
      "model.layers.1.self_attn.q_proj":{"quant_algo":"INT8"}}}})")),
            "nvfp4/bf16 bf16/fp8-tensor ");
}

TEST(Model, ARegularExpressionNeverBacktracks) {
  EXPECT_EQ(formats(quantized(compressed(R"("type":"float","strategy":"channel")", R"(,"ignore":["re:(.*)*!"])"))),
            "fp8-channel/fp8-channel fp8-channel/fp8-channel ");
}

}  // namespace
}  // namespace wd::checkpoint
