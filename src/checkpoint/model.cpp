#include "checkpoint/model.h"

#include <algorithm>
#include <initializer_list>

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

const Family& family_of(const Config& root) {
  const Config outer = root["model_type"];
  const Config inner = root["text_config"]["model_type"];
  for (const Config& type : {outer, inner}) {
    if (const Family* family = find_family(type.text_or(""))) return *family;
  }
  std::string known;
  for (const Family& family : all_families()) known.append(known.empty() ? "" : ", ").append(family.model_types[0]);
  outer.otherwise(inner.present() ? inner : outer).unsupported("the supported MoE models are " + known);
}

// A count that goes by several names, which must then agree.
int aliased_count(const Config& config, std::initializer_list<const char*> keys, int highest) {
  const auto* first = std::ranges::find_if(keys, [&](const char* key) { return config[key].present(); });
  if (first == keys.end()) first = keys.begin();
  const int count = config[*first].integer(1, highest);
  for (const char* key : keys) {
    if (config[key].integer_or(count, 1, highest) != count) config[key].reject(fmt::format("{} is {}", *first, count));
  }
  return count;
}

int width_of(const Config& value, int lowest = 8) {
  const int width = value.integer(lowest, WD_MAX_WIDTH);
  if (width % 8 != 0) value.unsupported("it must be a multiple of 8");
  return width;
}

wd_activation activation_of(const Family& family, const Config& config) {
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
  experts.num_experts = aliased_count(config, {"num_experts", "num_local_experts", "n_routed_experts"}, WD_MAX_EXPERTS);
  experts.hidden = width_of(config["moe_latent_size"].otherwise(config["hidden_size"]));
  experts.intermediate = width_of(config[family.width_key]);
  experts.activation = activation_of(family, config);
  experts.alpha = family.alpha;
  experts.beta = family.beta;
  experts.limit = family.limit == 0 ? 0 : config["swiglu_limit"].positive_or(family.limit);
  experts.weight_on_input = family.weight_on_input ? 1 : 0;
  return experts;
}

int shared_width(const SharedRule& rule, const Config& config, int expert_width) {
  if (rule.name.empty()) return 0;
  if (!rule.width_key.empty()) return width_of(config[rule.width_key], 0);
  return config["n_shared_experts"].integer_or(rule.count, 0, WD_MAX_WIDTH / expert_width) * expert_width;
}

wd_experts shared_of(const Family& family, const Config& config, const Model& model) {
  wd_experts shared = model.experts;
  shared.intermediate = model.experts_only ? 0 : shared_width(family.shared, config, model.experts.intermediate);
  shared.num_experts = shared.intermediate == 0 ? 0 : 1;
  shared.weight_on_input = 0;
  return shared;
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
}

void add_groups(wd_router& router, const RouterRule& rule, const Config& config, int top_k) {
  const bool by_best = config["topk_method"].text_or("") == "group_limited_greedy";
  if (rule.grouping != Grouping::kTopTwoSum && !by_best) return;
  const int groups = config["n_group"].integer_or(rule.groups, 1, kMaxGroups);
  if (groups == 1) return;
  const int group_size = router.num_experts / groups;
  if (router.num_experts % groups != 0 || (!by_best && group_size < 2)) {
    config["n_group"].reject(fmt::format("{} experts do not make {} such groups", router.num_experts, groups));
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
  return config["norm_topk_prob"].flag_or(rule == Renormalize::kUnlessRefused);
}

wd_router router_of(const Family& family, const Config& config, const Model& model) {
  check_rule_names(family, config);
  const RouterRule& rule = family.router;
  wd_router router{};
  router.size = sizeof router;
  router.num_experts = model.experts.num_experts;
  router.hidden = model.experts.hidden;
  router.logit_dtype = rule.fp32_logits ? WD_F32 : WD_BF16;
  router.scoring = rule.scoring;
  router.renormalize = renormalizes(rule.renormalize, config) ? 1 : 0;
  router.scale = rule.scale == 0 ? 1 : config["routed_scaling_factor"].positive_or(rule.scale);
  add_groups(router, rule, config, model.top_k);
  return router;
}

// The names that a quantisation config may give to one projection under `part` of a layer.
std::vector<std::string> module_names(const std::vector<Site>& sites, std::string Site::* part) {
  const bool routed = part == &Site::experts;
  std::vector<std::string> names;
  for (const Site& site : sites) {
    for (const char* projection : {"down_proj", "w2"}) names.push_back(site.*part + (routed ? "0." : "") + projection);
  }
  return names;
}

void add_layers(Model& model, const Config& root, const Config& config, const Config& quant_file) {
  const QuantizationConfig formats(
      root["quantization_config"].otherwise(config["quantization_config"]).otherwise(quant_file["quantization"]));
  model.gptq_zeros = formats.gptq_zeros();
  const std::vector<LayerKind> kinds = layer_kinds(*model.family, config);
  model.layers = static_cast<int>(kinds.size());
  for (int index = 0; index < model.layers; ++index) {
    const LayerKind kind = kinds[static_cast<size_t>(index)];
    if (kind == LayerKind::kDense) continue;
    const std::vector<Site> sites = sites_of(*model.family, index);
    MoeLayer layer{
        .index = index,
        .experts = formats.of(module_names(sites, &Site::experts)),
        .shared = model.shared.num_experts == 0 ? Quantization{} : formats.of(module_names(sites, &Site::shared)),
        .has_router = kind == LayerKind::kMoe && !model.experts_only};
    // DeepSeek-V4's quantization_config describes everything but the routed experts.
    if (layer.experts.format == WD_FORMAT_FP8_BLOCK && config["expert_dtype"].text_or("") == "fp4") {
      layer.experts = {WD_FORMAT_MXFP4};
    }
    model.moe_layers.push_back(layer);
  }
  if (model.moe_layers.empty()) root["model_type"].unsupported("this model has no MoE layer");
}

Model model_of(const Config& root, const Config& quant_file) {
  const Family& family = family_of(root);
  const Config config = root["text_config"].otherwise(root);
  if (!config["enable_moe_block"].flag_or(true)) config["enable_moe_block"].unsupported("this model has no MoE layer");

  Model model;
  model.family = &family;
  model.family_name = family.name;
  model.experts_only = family.router.weights.empty() || config["moe_latent_size"].present();
  model.experts = experts_of(family, config);
  model.top_k = aliased_count(config, {"num_experts_per_tok", "experts_per_token", "top_k_experts"},
                              std::min<int>(WD_MAX_TOP_K, model.experts.num_experts));
  model.shared = shared_of(family, config, model);
  model.router = router_of(family, config, model);
  model.has_logit_bias = !family.router.logit_bias.empty();
  model.has_selection_bias = !family.router.selection_bias.empty();
  model.has_expert_bias = family.expert_bias;
  model.has_shared_gate = !family.shared.gate.empty() && model.shared.num_experts != 0;
  add_layers(model, root, config, quant_file);
  set_format(model.experts, model.moe_layers.front().experts);
  set_format(model.shared, model.moe_layers.front().shared);
  return model;
}

Config read_config(const fs::path& path) { return Config::parse(read_file(path, kMaxConfigBytes), path.string()); }

bool is_folder(const fs::path& path) {
  std::error_code error;
  return fs::is_directory(path, error);
}

}  // namespace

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

void set_format(wd_experts& experts, const Quantization& quantization) {
  experts.format = quantization.format;
  experts.group_size = quantization.group_size;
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
