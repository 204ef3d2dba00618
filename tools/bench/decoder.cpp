#include "bench/decoder.h"

#include <algorithm>
#include <array>
#include <filesystem>
#include <map>
#include <string_view>

#include "base/error.h"
#include "checkpoint/config.h"
#include "checkpoint/file.h"
#include "checkpoint/quantization.h"

namespace wd::bench {
namespace {

using checkpoint::Config;

Decoder gpt_oss(int layers) {
  Decoder decoder{layers, 64, 8, 64, 201088};
  decoder.qkv_bias = decoder.output_bias = decoder.sinks = true;
  decoder.window = 128;
  decoder.sliding = {true, false};
  return decoder;
}

Decoder minimax_m2() {
  Decoder decoder{62, 48, 8, 128, 200064, HeadNorms::kAllHeads, 64};
  decoder.format = {WD_FORMAT_FP8_BLOCK};
  return decoder;
}

Decoder preset_decoder(const std::string& name) {
  const std::map<std::string, Decoder> presets{{"qwen3-30b", {48, 32, 4, 128, 151936, HeadNorms::kEachHead}},
                                               {"qwen3-235b", {94, 64, 4, 128, 151936, HeadNorms::kEachHead}},
                                               {"minimax-m2", minimax_m2()},
                                               {"mixtral", {32, 32, 8, 128, 32000}},
                                               {"gpt-oss-20b", gpt_oss(24)},
                                               {"gpt-oss-120b", gpt_oss(36)},
                                               {"granite-1b", {24, 16, 8, 64, 49155}}};
  if (const auto found = presets.find(name); found != presets.end()) return found->second;
  std::string names;
  for (const auto& preset : presets) names += preset.first + ", ";
  fail(ErrorKind::kInvalidArgument, "--step does not know the rest of {}; it takes {}or a config", name, names);
}

void add_family(Decoder& decoder, const Config& config) {
  constexpr std::array<std::string_view, 8> kTypes{"qwen3_moe", "gpt_oss", "mixtral",  "granitemoe",
                                                   "qwen2_moe", "olmoe",   "glm4_moe", "minimax_m2"};
  const std::string type = config["model_type"].text_or("");
  if (std::ranges::find(kTypes, type) == kTypes.end()) {
    std::string known;
    for (const std::string_view each : kTypes) known.append(known.empty() ? "" : ", ").append(each);
    config["model_type"].unsupported("--step takes " + known);
  }
  const bool biased = config["attention_bias"].flag_or(type == "gpt_oss");
  decoder.qkv_bias = biased || (type == "qwen2_moe" && config["qkv_bias"].flag_or(true));
  decoder.output_bias = biased && type != "glm4_moe";
  decoder.sinks = type == "gpt_oss";
  if (type == "qwen3_moe" || (type == "glm4_moe" && config["use_qk_norm"].flag_or(false))) {
    decoder.norms = HeadNorms::kEachHead;
  }
  if (type == "olmoe" || type == "minimax_m2") decoder.norms = HeadNorms::kAllHeads;
  if (!config["use_sliding_window"].flag_or(!type.starts_with("qwen"))) return;
  decoder.window = config["sliding_window"].integer_or(0, 0, WD_MAX_CONTEXT);
  for (const std::string& kind : config["layer_types"].texts()) decoder.sliding.push_back(kind == "sliding_attention");
  if (decoder.sliding.empty()) decoder.sliding = {true};
}

Decoder read_decoder(const std::filesystem::path& path, const checkpoint::Model& model) {
  const std::filesystem::path file = std::filesystem::is_directory(path) ? path / "config.json" : path;
  const Config config = Config::parse(checkpoint::read_file(file, checkpoint::kMaxConfigBytes), file.string());
  Decoder decoder;
  add_family(decoder, config);
  decoder.layers = model.layers;
  decoder.heads = config["num_attention_heads"].integer(1, WD_MAX_HEADS);
  decoder.kv_heads = config["num_key_value_heads"].integer_or(decoder.heads, 1, decoder.heads);
  decoder.head_size = config["head_dim"].integer_or(model.experts.hidden / decoder.heads, 1, WD_MAX_HEADS);
  decoder.vocabulary = config["vocab_size"].integer(1, WD_MAX_WIDTH);
  const float turned =
      config["partial_rotary_factor"].otherwise(config["rope_parameters"]["partial_rotary_factor"]).positive_or(1);
  decoder.rotary_size = config["rotary_dim"].integer_or(
      static_cast<int>(std::min(turned, 1.0F) * static_cast<float>(decoder.head_size)), 1, decoder.head_size);
  decoder.dense_layers = model.layers - static_cast<int>(model.moe_layers.size());
  if (decoder.dense_layers > 0) decoder.dense_intermediate = config["intermediate_size"].integer(8, WD_MAX_WIDTH);
  const std::array<std::string, 1> query{"model.layers.0.self_attn.q_proj"};
  const checkpoint::Declared declared = model.formats->of(query);
  if (declared.obstacle.empty()) decoder.format = declared.quantization;
  return decoder;
}

}  // namespace

Decoder decoder_of(const std::string& name, const checkpoint::Model& model) {
  return model.family == nullptr ? preset_decoder(name) : read_decoder(name, model);
}

}  // namespace wd::bench
