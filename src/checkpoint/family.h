// A model family is data: where its tensors are, which config keys size them, and the rules of its block.
#pragma once

#include <warpdecode/warpdecode.h>

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace wd::checkpoint {

// Which layers have an MoE block.
enum class LayerRule : uint8_t {
  kAll,
  kSparseStep,   // decoder_sparse_step and mlp_only_layers
  kDenseFirst,   // mlp_layer_types, moe_layers_enum, or first_k_dense_replace and moe_layer_freq
  kRange,        // moe_layer_start_index, moe_layer_end_index and moe_layer_interval
  kHashFirst,    // all; mlp_layer_types or num_hash_layers says which take their ids from a table
  kInterleaved,  // moe_layers or interleave_moe_layer_step
  kHybrid,       // layers_block_type or hybrid_override_pattern
};

enum class Renormalize : uint8_t { kNever, kAlways, kIfAsked, kUnlessRefused };  // the last two by norm_topk_prob

enum class Grouping : uint8_t {
  kNone,
  kByMethod,  // by the best expert, if topk_method is group_limited_greedy
  kTopTwoSum,
};

using Names = std::vector<std::string_view>;  // alternatives; the usual one is first

struct RouterRule {
  Names weights = {"gate.weight"};  // inside the block; empty where the caller brings the routing
  Names logit_bias = {};
  Names selection_bias = {};
  wd_scoring scoring = WD_SCORE_SOFTMAX;
  Renormalize renormalize = Renormalize::kAlways;
  Grouping grouping = Grouping::kNone;
  bool fp32_logits = false;  // otherwise they are rounded to the type of the router's weights

  // The defaults of the family's config class. A scale of 0 means that it has none.
  float scale = 0;
  std::string_view scale_key = "routed_scaling_factor";
  int groups = 1;
  int kept_groups = 1;

  std::string_view bias_flag = {};    // a key that may switch the selection bias off
  std::string_view scoring_key = {};  // a key that may ask for sigmoid instead
};

struct SharedRule {
  Names names = {};  // inside the block, or beside it after "../"; empty for none
  std::string_view width_key = {};
  int count = 0;  // with no width_key, the default of n_shared_experts, each as wide as a routed expert
  std::string_view gate = {};
  std::string_view combination_key = {};  // "sum" or "average", which is the default
};

struct Family {
  const char* name;
  Names model_types;
  std::string_view layer_prefix = {};  // tried before kLayerPrefixes
  Names blocks = {"mlp"};
  std::string_view width_key = "moe_intermediate_size";
  LayerRule layers = LayerRule::kAll;
  int dense_layers = 0;  // the default of first_k_dense_replace
  RouterRule router = {};
  SharedRule shared = {};

  std::string_view activation_key = "hidden_act";  // empty where the code does not ask
  std::string_view activation = "silu";            // where the config names none
  float alpha = 0;
  std::string_view alpha_key = {};
  float beta = 0;
  float limit = 0;             // if not 0, the default of swiglu_limit
  bool caps_by_layer = false;  // WD_SWIGLU_CAPPED, by swiglu_limits and swiglu_limits_shared
  bool weight_on_input = false;
  bool expert_bias = false;
  bool interleaved = false;  // fused gate and up alternate; otherwise all of gate comes first
};

// What comes before a layer's number in a tensor's name. It follows the model's wrapper class, not its family.
constexpr std::array<std::string_view, 7> kLayerPrefixes = {"model.layers.",
                                                            "model.language_model.layers.",
                                                            "language_model.model.layers.",
                                                            "language_model.layers.",
                                                            "backbone.layers.",
                                                            "layers.",
                                                            "language_model.model.blocks."};

std::span<const Family> all_families();
const Family* find_family(std::string_view model_type);

// The starts of the names of one layer's tensors. Each ends in a dot.
struct Site {
  std::string layer;
  std::string block;
  std::string experts;
  std::string shared;  // empty where the family has none
};

// Every way in which a checkpoint may name this layer, the usual one first.
std::vector<Site> sites_of(const Family& family, int layer);

}  // namespace wd::checkpoint
