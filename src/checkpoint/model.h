// What a model's config files say about its MoE blocks.
#pragma once

#include <warpdecode/warpdecode.h>

#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace wd::checkpoint {

struct Family;
class QuantizationConfig;

struct Quantization {
  wd_format format = WD_FORMAT_BF16;
  int32_t group_size = 0;  // as in wd_experts: 0 except for INT4

  bool operator==(const Quantization&) const = default;
};

// A layer's routed experts, or its shared one.
struct ExpertSet {
  int count = 0;
  int width = 0;
  float limit = 0;
  Quantization quantization;  // once loaded
  std::string widened;        // if not empty, what no kernel takes as it is stored: "8-bit integers"
  std::string doubt;          // if not empty, why the config alone does not give the format

  bool operator==(const ExpertSet&) const = default;
};

struct MoeLayer {
  int index = 0;
  int top_k = 0;
  ExpertSet experts;
  ExpertSet shared;
  bool has_router = true;  // false where the ids come from something other than the experts' input

  // Throws if only the tensors can tell the formats.
  void require_formats() const;
};

struct Model {
  const Family* family = nullptr;
  const char* family_name = "";
  int layers = 0;
  std::vector<MoeLayer> moe_layers;  // never empty
  int top_k = 0;

  // Sizes and rules, with every pointer null. What may differ by layer is the first MoE layer's.
  wd_router router{};
  wd_experts experts{};
  wd_experts shared{};  // num_experts is 0 where there is none

  bool has_logit_bias = false;
  bool has_selection_bias = false;
  bool has_expert_bias = false;
  bool has_shared_gate = false;
  bool experts_only = false;     // the router and the shared expert, if any, do not see the experts' input
  bool averages_shared = false;  // the result is (routed + shared) / 2; router.scale has the first half
  std::shared_ptr<const QuantizationConfig> formats;

  // Throws for a layer that is dense or absent.
  [[nodiscard]] const MoeLayer& moe_layer(int index) const;
};

// `path` is a checkpoint's folder, or a config file. ModelOpt's hf_quant_config.json is found beside it.
Model read_model(const std::filesystem::path& path);

// The text of config.json, and of hf_quant_config.json where there is one.
Model parse_model(std::string_view config, std::string_view quant_config = {});

// The folder that holds `path`'s tensors.
std::filesystem::path folder_of(const std::filesystem::path& path);

// `experts`, with one layer's sizes and format.
wd_experts with_set(wd_experts experts, const ExpertSet& set);

std::string to_text(const Quantization& quantization);    // "int4 (group 32)"
std::string to_ranges(std::span<const MoeLayer> layers);  // "1, 3-60"

}  // namespace wd::checkpoint
