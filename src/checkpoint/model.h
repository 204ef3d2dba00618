// What a model's config files say about its MoE blocks.
#pragma once

#include <warpdecode/warpdecode.h>

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace wd::checkpoint {

struct Family;

struct Quantization {
  wd_format format = WD_FORMAT_BF16;
  int32_t group_size = 0;  // as in wd_experts: 0 except for INT4

  bool operator==(const Quantization&) const = default;
};

// GPTQ's first layout stores each zero point less one, and only the config tells it from the second.
enum class GptqZeros : uint8_t { kUnknown, kLessOne, kPlain };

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
  bool experts_only = false;  // the router and the shared expert, if any, do not see the experts' input
  GptqZeros gptq_zeros = GptqZeros::kUnknown;

  // Throws for a layer that is dense or absent.
  [[nodiscard]] const MoeLayer& moe_layer(int index) const;
};

// `path` is a checkpoint's folder, or a config file. ModelOpt's hf_quant_config.json is found beside it.
Model read_model(const std::filesystem::path& path);

// The text of config.json, and of hf_quant_config.json where there is one.
Model parse_model(std::string_view config, std::string_view quant_config = {});

// The folder that holds `path`'s tensors.
std::filesystem::path folder_of(const std::filesystem::path& path);

void set_format(wd_experts& experts, const Quantization& quantization);

std::string to_text(const Quantization& quantization);    // "int4 (group 32)"
std::string to_ranges(std::span<const MoeLayer> layers);  // "1, 3-60"

}  // namespace wd::checkpoint
