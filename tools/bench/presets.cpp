#include "bench/presets.h"

#include <utility>

#include "base/error.h"

namespace wd::bench {
namespace {

Model stored_as(wd_format format, Model model) {
  model.experts.format = model.shared.format = format;
  return model;
}

Model with_shared(int intermediate, Model model) {
  model.shared = model.experts;
  model.shared.num_experts = 1;
  model.shared.intermediate = intermediate;
  model.shared.weight_on_input = 0;
  return model;
}

Model with_gated_shared(int intermediate, Model model) {
  model.has_shared_gate = true;
  return with_shared(intermediate, std::move(model));
}

Model with_sigmoid_router(float scale, Model model) {
  model.router.scoring = WD_SCORE_SIGMOID;
  model.router.scale = scale;
  model.has_selection_bias = true;
  return model;
}

Model with_activation(wd_activation activation, Model model) {
  model.experts.activation = activation;
  return model;
}

Model deepseek_v3() {
  Model model = with_sigmoid_router(2.5F, plain_model(7168, 2048, 256, 8));
  model.router.num_groups = 8;
  model.router.kept_groups = 4;
  model.router.group_score = WD_GROUP_TOP2_SUM;
  return stored_as(WD_FORMAT_FP8_BLOCK, with_shared(2048, model));
}

Model kimi_k2() {
  Model model = with_shared(2048, with_sigmoid_router(2.827F, plain_model(7168, 2048, 384, 8)));
  model.experts.format = WD_FORMAT_INT4;
  model.experts.group_size = 32;
  return model;
}

Model gpt_oss(int experts) {
  Model model = plain_model(2880, 2880, experts, 4);
  model.experts.alpha = 1.702F;
  model.experts.beta = 1;
  model.experts.limit = 7;
  model.router.scoring = WD_SCORE_TOPK_SOFTMAX;
  model.has_logit_bias = model.has_expert_bias = true;
  return stored_as(WD_FORMAT_MXFP4, model);
}

Model nemotron_nano() {
  return with_shared(3712, with_activation(WD_RELU2, with_sigmoid_router(2.5F, plain_model(2688, 1856, 128, 6))));
}

Model llama4_scout() {
  Model model = plain_model(5120, 8192, 16, 1);
  model.router.scoring = WD_SCORE_SIGMOID;
  model.router.renormalize = 0;
  model.experts.weight_on_input = 1;
  return with_shared(8192, model);
}

Model olmoe() {
  Model model = plain_model(2048, 1024, 64, 8);
  model.router.renormalize = 0;
  return model;
}

std::vector<std::pair<std::string, Model>> presets() {
  const Model qwen3_30b = plain_model(2048, 768, 128, 8);
  const Model qwen3_235b = plain_model(4096, 1536, 128, 8);
  const Model mixtral = plain_model(4096, 14336, 8, 2);
  const Model glm_air = with_shared(1408, with_sigmoid_router(1, plain_model(4096, 1408, 128, 8)));
  return {{"qwen3-30b", qwen3_30b},
          {"qwen3-30b-tp4", sharded(qwen3_30b, 4)},
          {"qwen3-235b", qwen3_235b},
          {"qwen3-235b-tp8", sharded(qwen3_235b, 8)},
          {"qwen3-next", with_gated_shared(512, plain_model(2048, 512, 512, 10))},
          {"qwen3.5-35b", with_gated_shared(512, plain_model(2048, 512, 256, 8))},
          {"dsv3", deepseek_v3()},
          {"dsv3-tp8", sharded(deepseek_v3(), 8)},
          {"kimi-k2.5-tp8", sharded(kimi_k2(), 8)},
          {"glm-4.5-air", glm_air},
          {"glm-4.5-air-tp4", sharded(glm_air, 4)},
          {"minimax-m2", stored_as(WD_FORMAT_FP8_BLOCK, with_sigmoid_router(1, plain_model(3072, 1536, 256, 8)))},
          {"mixtral", mixtral},
          {"mixtral-tp4", sharded(mixtral, 4)},
          {"gpt-oss-20b", gpt_oss(32)},
          {"gpt-oss-120b", gpt_oss(128)},
          {"nemotron-nano", nemotron_nano()},
          {"nemotron-nano-tp4", sharded(nemotron_nano(), 4)},
          {"gemma4-26b", with_activation(WD_GEGLU_TANH, plain_model(2816, 704, 128, 8))},
          {"llama4-scout-tp8", sharded(llama4_scout(), 8)},
          {"olmoe", olmoe()},
          {"granite-1b", plain_model(1024, 512, 32, 8)}};
}

}  // namespace

Model plain_model(int hidden, int intermediate, int experts, int top_k) {
  Model model;
  model.top_k = top_k;
  model.experts.size = sizeof model.experts;
  model.experts.num_experts = experts;
  model.experts.hidden = hidden;
  model.experts.intermediate = intermediate;
  model.router.size = sizeof model.router;
  model.router.num_experts = experts;
  model.router.hidden = hidden;
  model.router.renormalize = 1;
  return model;
}

std::vector<std::string> preset_names() {
  std::vector<std::string> names;
  for (const auto& preset : presets()) names.push_back(preset.first);
  return names;
}

std::optional<Model> find_preset(std::string_view name) {
  for (const auto& preset : presets()) {
    if (preset.first == name) return preset.second;
  }
  return std::nullopt;
}

Model sharded(Model model, int ranks) {
  require(ranks >= 1, "--tensor-parallel is {}; it must be at least 1", ranks);
  for (wd_experts* experts : {&model.experts, &model.shared}) {
    require(ranks == 1 || experts->intermediate % (int64_t{8} * ranks) == 0,
            "--tensor-parallel is {}, which does not cut {} neurons into multiples of 8", ranks, experts->intermediate);
    experts->intermediate /= ranks;
  }
  return model;
}

}  // namespace wd::bench
