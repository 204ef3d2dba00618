#include "checkpoint/model.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "checkpoint/config.h"
#include "checkpoint/family.h"
#include "checkpoint/file.h"
#include "checkpoint/layer_kinds.h"
#include "checkpoint/quantization.h"
#include "format/formats.h"
#include "ops/moe/routing.h"

namespace wd::checkpoint {
namespace {

namespace fs = std::filesystem;

constexpr std::array<std::string_view, 4> kCountKeys = {"num_experts", "num_local_experts", "n_routed_experts",
                                                        "moe_num_experts"};
constexpr std::array<std::string_view, 7> kTopKKeys = {"num_experts_per_tok",
                                                       "experts_per_token",
                                                       "top_k_experts",
                                                       "num_experts_per_token",
                                                       "moe_k",
                                                       "moe_topk",
                                                       "moe_top_k"};
constexpr std::array<std::string_view, 3> kSharedCountKeys = {"n_shared_experts", "num_shared_experts",
                                                              "moe_num_shared_experts"};
constexpr float kDefaultJitter = 0.01F;
constexpr float kNegligibleSum = 1e-6F;

// The language model's part of a multimodal config.
Config text_config_of(const Config& root) {
  const Config outer = root["thinker_config"].otherwise(root);
  return outer["text_config"].otherwise(outer);
}

const Family& family_of(const Config& root) {
  const Config outer = root["model_type"];
  const Config inner = text_config_of(root)["model_type"];
  for (const Config& type : {outer, inner}) {
    if (const Family* family = find_family(type.text_or(""))) return *family;
  }
  std::string known;
  for (const Family& family : all_families()) known.append(known.empty() ? "" : ", ").append(family.model_types[0]);
  outer.otherwise(inner.present() ? inner : outer).unsupported("the supported MoE models are " + known);
}

// A layer's count that goes by several names, which must then agree.
int aliased_count(const Config& config, std::span<const std::string_view> keys, int layer, int highest) {
  const auto found = std::ranges::find_if(keys, [&](std::string_view key) { return config[key].present(); });
  const std::string_view first = found == keys.end() ? keys.front() : *found;
  const int count = config[first].for_layer(layer).integer(1, highest);
  for (const std::string_view key : keys) {
    const Config other = config[key].for_layer(layer);
    if (other.integer_or(count, 1, highest) != count) other.reject(fmt::format("{} is {}", first, count));
  }
  return count;
}

int width_of(const Config& value, int lowest = 8) {
  const int width = value.integer(lowest, WD_MAX_WIDTH);
  if (width % 8 != 0) value.unsupported("it must be a multiple of 8");
  return width;
}

wd_activation activation_of(const Family& family, const Config& config) {
  if (family.activation_key.empty()) return family.caps_by_layer ? WD_SWIGLU_CAPPED : WD_SWIGLU;
  const Config given = config[family.activation_key];
  const std::string name = given.text_or(family.activation);
  if (family.activation == "relu2") {
    if (name != "relu2") given.unsupported("experts with no gate support only relu2");
    return WD_RELU2;
  }
  if (name == "silu" || name == "swish") return WD_SWIGLU;
  if (family.alpha == 0 && (name == "gelu_pytorch_tanh" || name == "gelu_new")) return WD_GEGLU_TANH;
  given.unsupported(family.alpha == 0 ? "gated experts support silu and gelu_pytorch_tanh" : "only silu is supported");
}

wd_experts experts_of(const Family& family, const Config& config) {
  wd_experts experts{};
  experts.size = sizeof experts;
  experts.hidden = width_of(config["moe_latent_size"].otherwise(config["hidden_size"]));
  experts.activation = activation_of(family, config);
  experts.alpha = family.alpha_key.empty() ? family.alpha : config[family.alpha_key].positive_or(family.alpha);
  experts.beta = family.beta;
  experts.weight_on_input = family.weight_on_input ? 1 : 0;
  return experts;
}

int shared_width(const SharedRule& rule, const Config& config, int expert_width) {
  if (rule.names.empty()) return 0;
  if (!rule.width_key.empty()) return width_of(config[rule.width_key], 0);
  return config.any_of(kSharedCountKeys).integer_or(rule.count, 0, WD_MAX_WIDTH / expert_width) * expert_width;
}

float limit_of(const Family& family, const Config& config, const char* cap_key, int layer) {
  if (family.caps_by_layer) return config[cap_key].for_layer(layer).non_negative_or(0);
  return family.limit == 0 ? 0 : config["swiglu_limit"].positive_or(family.limit);
}

bool averages_shared(const SharedRule& rule, const Config& config) {
  if (rule.combination_key.empty()) return false;
  const std::string how = config[rule.combination_key].text_or("average");
  if (how != "average" && how != "sum") config[rule.combination_key].unsupported("the known ways are average and sum");
  return how == "average";
}

// A config may name a rule that its family's code does not have. That must not pass for the family's own.
void check_rule_names(const Family& family, const Config& config) {
  const RouterRule& rule = family.router;
  std::string scoring = "softmax";
  if (rule.scoring == WD_SCORE_SIGMOID) scoring = "sigmoid";
  if (rule.scoring == WD_SCORE_SQRT_SOFTPLUS) scoring = "sqrtsoftplus";
  if (config["scoring_func"].text_or(scoring) != scoring) {
    config["scoring_func"].unsupported(fmt::format("{} routes by {}", family.name, scoring));
  }
  const std::string usual = rule.selection_bias.empty() ? "greedy" : "noaux_tc";
  const std::string method = config["topk_method"].text_or(usual);
  if (method != usual && (rule.grouping != Grouping::kByMethod || method != "group_limited_greedy")) {
    config["topk_method"].unsupported(fmt::format("{} has no such method", family.name));
  }
  if (rule.renormalize == Renormalize::kNever && config["norm_topk_prob"].flag_or(false)) {
    config["norm_topk_prob"].unsupported(fmt::format("{} does not renormalise", family.name));
  }
  if (config["moe_norm_min"].non_negative_or(0) > kNegligibleSum) {
    config["moe_norm_min"].unsupported("the sum of a token's weights has no floor here");
  }
}

void add_groups(wd_router& router, const RouterRule& rule, const Config& config, int top_k) {
  const bool by_best = config["topk_method"].text_or("") == "group_limited_greedy";
  if (rule.grouping != Grouping::kTopTwoSum && !by_best) return;
  const Config given = config["num_expert_group"].otherwise(config["n_group"]);
  const int groups = given.integer_or(rule.groups, 1, kMaxGroups);
  if (groups == 1) return;
  const int group_size = router.num_experts / groups;
  if (router.num_experts % groups != 0 || (!by_best && group_size < 2)) {
    given.reject(fmt::format("{} experts do not make {} such groups", router.num_experts, groups));
  }
  const int kept = config["topk_group"].integer_or(rule.kept_groups, 1, groups);
  if (kept > groups || kept * group_size < top_k) {
    config["topk_group"].reject(fmt::format("{} of {} groups cannot supply {} experts", kept, groups, top_k));
  }
  router.num_groups = groups;
  router.kept_groups = kept;
  router.group_score = by_best ? WD_GROUP_MAX : WD_GROUP_TOP2_SUM;
}

bool renormalizes(Renormalize rule, const Config& config) {
  if (rule == Renormalize::kNever || rule == Renormalize::kAlways) return rule == Renormalize::kAlways;
  return config["moe_renormalize"].otherwise(config["norm_topk_prob"]).flag_or(rule == Renormalize::kUnlessRefused);
}

wd_scoring scoring_of(const RouterRule& rule, const Config& config) {
  if (rule.scoring_key.empty()) return rule.scoring;
  const std::string name = config[rule.scoring_key].text_or("softmax");
  if (name != "softmax" && name != "sigmoid")
    config[rule.scoring_key].unsupported("the known ones are softmax and sigmoid");
  return name == "sigmoid" ? WD_SCORE_SIGMOID : rule.scoring;
}

wd_router router_of(const Family& family, const Config& config, const Model& model) {
  check_rule_names(family, config);
  const RouterRule& rule = family.router;
  wd_router router{};
  router.size = sizeof router;
  router.num_experts = model.experts.num_experts;
  router.hidden = model.experts.hidden;
  router.logit_dtype = rule.fp32_logits ? WD_F32 : WD_BF16;
  router.scoring = scoring_of(rule, config);
  router.renormalize = renormalizes(rule.renormalize, config) ? 1 : 0;
  router.scale = rule.scale == 0 ? 1 : config[rule.scale_key].positive_or(rule.scale);
  if (model.averages_shared) router.scale /= 2;
  if (rule.scoring == WD_SCORE_SPARSEMIXER) {
    if (model.top_k != 2) config.any_of(kTopKKeys).unsupported(fmt::format("{} always routes to 2", family.name));
    router.jitter = config["router_jitter_noise"].non_negative_or(kDefaultJitter);
  }
  add_groups(router, rule, config, model.top_k);
  return router;
}

void declare(ExpertSet& set, const Declared& declared) {
  set.quantization = declared.obstacle.empty() ? declared.quantization : Quantization{};
  set.widened = declared.obstacle;
  set.doubt = declared.doubt;
}

MoeLayer layer_of(const Model& model, const Config& config, int index) {
  const Family& family = *model.family;
  const std::vector<Site> sites = sites_of(family, index);
  MoeLayer layer;
  layer.index = index;
  layer.experts.count = aliased_count(config, kCountKeys, index, WD_MAX_EXPERTS);
  layer.experts.width = width_of(config[family.width_key].for_layer(index));
  layer.experts.limit = limit_of(family, config, "swiglu_limits", index);
  declare(layer.experts, model.formats->of_experts(sites));
  layer.top_k = aliased_count(config, kTopKKeys, index, std::min<int>(WD_MAX_TOP_K, layer.experts.count));
  layer.shared.width = model.experts_only ? 0 : shared_width(family.shared, config, layer.experts.width);
  if (layer.shared.width != 0) {
    layer.shared.count = 1;
    layer.shared.limit = limit_of(family, config, "swiglu_limits_shared", index);
    declare(layer.shared, model.formats->of_shared(sites));
  }
  return layer;
}

void add_layers(Model& model, const Config& config) {
  const std::vector<LayerKind> kinds = layer_kinds(*model.family, config);
  model.layers = static_cast<int>(kinds.size());
  for (int index = 0; index < model.layers; ++index) {
    const LayerKind kind = kinds[static_cast<size_t>(index)];
    if (kind == LayerKind::kDense) continue;
    model.moe_layers.push_back(layer_of(model, config, index));
    model.moe_layers.back().has_router = kind == LayerKind::kMoe && !model.experts_only;
  }
}

Model model_of(const Config& root, const Config& quant_file) {
  const Family& family = family_of(root);
  const Config config = text_config_of(root);
  if (!config["enable_moe_block"].flag_or(true)) config["enable_moe_block"].unsupported("this model has no MoE layer");

  Model model;
  model.family = &family;
  model.family_name = family.name;
  model.experts_only = family.router.weights.empty() || config["moe_latent_size"].present();
  model.formats =
      std::make_shared<QuantizationConfig>(root["quantization_config"].otherwise(config["quantization_config"]),
                                           quant_file["quantization"], config["expert_dtype"]);
  const wd_experts rules = experts_of(family, config);
  add_layers(model, config);
  if (model.moe_layers.empty()) root["model_type"].unsupported("this model has no MoE layer");

  const MoeLayer& first = model.moe_layers.front();
  const RouterRule& rule = family.router;
  model.top_k = first.top_k;
  model.experts = with_set(rules, first.experts);
  model.shared = with_set(rules, first.shared);
  model.shared.weight_on_input = 0;
  model.averages_shared = first.shared.count != 0 && averages_shared(family.shared, config);
  model.router = router_of(family, config, model);
  model.has_logit_bias = !rule.logit_bias.empty();
  model.has_selection_bias =
      !rule.selection_bias.empty() && (rule.bias_flag.empty() || config[rule.bias_flag].flag_or(true));
  model.has_expert_bias = family.expert_bias;
  model.has_shared_gate = !family.shared.gate.empty() && first.shared.count != 0;
  return model;
}

Config read_config(const fs::path& path) { return Config::parse(read_file(path, kMaxConfigBytes), path.string()); }

bool is_folder(const fs::path& path) {
  std::error_code error;
  return fs::is_directory(path, error);
}

}  // namespace

void MoeLayer::require_formats() const {
  for (const ExpertSet* set : {&experts, &shared}) {
    if (!set->doubt.empty()) throw Error(ErrorKind::kUnsupported, set->doubt);
  }
}

const MoeLayer& Model::moe_layer(int index) const {
  require(index >= 0 && index < layers, "layer {} does not exist; the model has layers 0 to {}", index, layers - 1);
  const auto found = std::ranges::find(moe_layers, index, &MoeLayer::index);
  if (found != moe_layers.end()) return *found;
  fail(ErrorKind::kInvalidArgument, "layer {} is dense; the MoE layers are {}", index, to_ranges(moe_layers));
}

Model read_model(const fs::path& path) {
  require(!path.empty(), "the checkpoint's path is empty");
  const fs::path file = is_folder(path) ? path / "config.json" : path;
  const Config root = read_config(file);
  // A config kept under another name, NAME.json, has its companion in NAME.hf_quant_config.json.
  const std::string prefix = file.filename() == "config.json" ? "" : file.stem().string() + ".";
  const fs::path quant_file = file.parent_path() / (prefix + "hf_quant_config.json");
  return model_of(root, is_listed(quant_file) ? read_config(quant_file) : Config());
}

Model parse_model(std::string_view config, std::string_view quant_config) {
  return model_of(Config::parse(std::string(config), "config.json"),
                  quant_config.empty() ? Config() : Config::parse(std::string(quant_config), "hf_quant_config.json"));
}

fs::path folder_of(const fs::path& path) {
  if (is_folder(path)) return path;
  return path.has_parent_path() ? path.parent_path() : ".";
}

wd_experts with_set(wd_experts experts, const ExpertSet& set) {
  experts.num_experts = set.count;
  experts.intermediate = set.width;
  experts.limit = set.limit;
  experts.format = set.quantization.format;
  experts.group_size = set.quantization.group_size;
  return experts;
}

std::string to_text(const Quantization& quantization) {
  const char* name = format_info(quantization.format).name;
  if (quantization.group_size == 0) return name;
  if (quantization.group_size == -1) return fmt::format("{} (one group a row)", name);
  return fmt::format("{} (group {})", name, quantization.group_size);
}

std::string to_ranges(std::span<const MoeLayer> layers) {
  std::string text;
  for (size_t first = 0; first < layers.size();) {
    size_t last = first;
    while (last + 1 < layers.size() && layers[last + 1].index == layers[last].index + 1) ++last;
    text.append(text.empty() ? "" : ", ").append(std::to_string(layers[first].index));
    if (last > first) text += fmt::format("-{}", layers[last].index);
    first = last + 1;
  }
  return text;
}

}  // namespace wd::checkpoint
