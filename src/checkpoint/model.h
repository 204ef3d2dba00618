// What a model's config files say about its MoE blocks.
#pragma once

#include <warpdecode/warpdecode.h>

#include <cstdint>
#include <filesystem>
#include <string_view>
#include <vector>

namespace wd::checkpoint {

struct Family;

struct Quantization {
  wd_format format = WD_FORMAT_BF16;
  int32_t group_size = 0;  // as in wd_experts: 0 except for INT4

  bool operator==(const Quantization&) const = default;
};

struct MoeLayer {
  int index = 0;
  Quantization experts;
  Quantization shared;
  bool has_router = true;  // false where the ids come from something other than the experts' input
};

struct Model {
  const Family* family = nullptr;
  const char* family_name = "";
  int layers = 0;
  std::vector<MoeLayer> moe_layers;  // never empty
  int top_k = 0;

  // Sizes and rules, with every pointer null. The formats are those of the first MoE layer.
  wd_router router{};
  wd_experts experts{};
  wd_experts shared{};  // num_experts is 0 where there is none

  bool has_logit_bias = false;
  bool has_selection_bias = false;
  bool has_expert_bias = false;
  bool has_shared_gate = false;
  bool zero_points_less_one = false;  // GPTQ's first layout

  // Throws for a layer that is dense or absent.
  [[nodiscard]] const MoeLayer& moe_layer(int index) const;
};

// `path` is a checkpoint's folder, or a config file. ModelOpt's hf_quant_config.json is found beside it.
Model read_model(const std::filesystem::path& path);

// The text of config.json, and of hf_quant_config.json where there is one.
Model parse_model(std::string_view config, std::string_view quant_config = {});

}  // namespace wd::checkpoint
