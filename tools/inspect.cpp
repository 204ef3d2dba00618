// warpdecode inspect: what a checkpoint's MoE blocks are, as text or as JSON.
#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include <array>
#include <cmath>
#include <memory>
#include <string>

#include "base/error.h"
#include "checkpoint/hub_cache.h"
#include "checkpoint/plan.h"
#include "command/command.h"
#include "messages.h"
#include "survey.h"

namespace wd::cli {
namespace {

using checkpoint::bytes_text;
using checkpoint::ExpertSet;
using checkpoint::Model;
using checkpoint::MoeLayer;
using Json = nlohmann::ordered_json;

// A kernel that only reads takes about this long on an H100 SXM: a launch, and then its bytes at this rate.
constexpr double kLaunchMicroseconds = 1.8;
constexpr double kH100TerabytesASecond = 3.21;

constexpr std::array<const char*, 4> kActivations = {"swiglu", "geglu-tanh", "relu2", "swiglu-capped"};
constexpr std::array<const char*, 5> kScorings = {"softmax", "topk-softmax", "sigmoid", "sqrt-softplus", "sparsemixer"};
constexpr std::array<const char*, 2> kGroupScores = {"max", "top2-sum"};

struct Options {
  std::string checkpoint;
  bool json = false;
  double read_rate = kH100TerabytesASecond;
};

double floor_microseconds(const TokenBytes& bytes, double read_rate) {
  return kLaunchMicroseconds + static_cast<double>(bytes.total()) / (read_rate * 1e6);
}

void print_line(const char* label, const std::string& text) { fmt::print("{:<15}{}\n", label, text); }

std::string routing_text(const Model& model) {
  const wd_router& router = model.router;
  std::string text = kScorings.at(router.scoring);
  if (router.jitter != 0) text += fmt::format(", jitter {}", router.jitter);
  if (model.has_logit_bias) text += ", logit bias";
  if (model.has_selection_bias) text += ", selection bias";
  if (router.num_groups > 1) {
    text += fmt::format(", {} of {} groups by {}", router.kept_groups, router.num_groups,
                        kGroupScores.at(router.group_score));
  }
  if (router.renormalize != 0) text += ", renormalised";
  if (router.scale != 1) text += fmt::format(", scaled by {}", router.scale);
  if (model.experts.weight_on_input != 0) text += ", weight on the input";
  return text;
}

std::string activation_text(const Model& model) {
  const wd_experts& experts = model.experts;
  std::string text = kActivations.at(experts.activation);
  if (experts.alpha != 0) text += fmt::format(", alpha {}", experts.alpha);
  if (experts.beta != 0) text += fmt::format(", beta {}", experts.beta);
  if (experts.limit != 0) text += fmt::format(", limit {}", experts.limit);
  if (model.has_expert_bias) text += ", with biases";
  return text;
}

std::string format_text(const ExpertSet& set) {
  return to_text(set.quantization) + (set.widened.empty() ? "" : " (widened from " + set.widened + ")");
}

std::string shape_text(const Model& model, const MoeLayer& layer) {
  return fmt::format("hidden {}, intermediate {}, {} experts, top {}", model.experts.hidden, layer.experts.width,
                     layer.experts.count, layer.top_k);
}

// What these layers have that the heading does not say.
void print_departures(const Model& model, const MoeLayer& layer) {
  const MoeLayer& usual = model.moe_layers.front();
  if (shape_text(model, layer) != shape_text(model, usual)) print_line("shape", shape_text(model, layer));
  if (layer.shared.width != usual.shared.width)
    print_line("shared expert", fmt::format("intermediate {}", layer.shared.width));
  const auto limit_text = [](const ExpertSet& set) { return set.limit == 0 ? "none" : fmt::format("{}", set.limit); };
  if (layer.experts.limit != usual.experts.limit ||
      (layer.shared.count != 0 && layer.shared.limit != usual.experts.limit)) {
    print_line("limit", limit_text(layer.experts) + "; shared expert " + limit_text(layer.shared));
  }
}

void print_group(const Model& model, const LayerGroup& group, double read_rate) {
  const MoeLayer& first = group.layers.front();
  const bool has_shared = model.shared.num_experts != 0;
  fmt::print("\n");
  print_line("layers", to_ranges(group.layers) + (first.has_router ? "" : " (need topk_ids and topk_weights)"));
  print_departures(model, first);
  print_line("format", format_text(first.experts) + (has_shared ? "; shared expert " + format_text(first.shared) : ""));
  std::string parts = "experts " + bytes_text(group.bytes.experts);
  if (has_shared) parts += ", shared " + bytes_text(group.bytes.shared);
  if (first.has_router) parts += ", router " + bytes_text(group.bytes.router);
  print_line("bytes a token", fmt::format("{} a layer ({})", bytes_text(group.bytes.total()), parts));
  print_line("floor", fmt::format("{:.1f} us a layer at one token ({} us + bytes at {} TB/s)",
                                  floor_microseconds(group.bytes, read_rate), kLaunchMicroseconds, read_rate));
}

void print_text(const Survey& found, double read_rate) {
  const Model& model = found.model;
  print_line("family", model.family_name);
  print_line("MoE layers",
             fmt::format("{} ({} of {})", to_ranges(model.moe_layers), model.moe_layers.size(), model.layers));
  print_line("shape", shape_text(model, model.moe_layers.front()));
  print_line("routing", model.experts_only ? "supplied: only the routed experts are run" : routing_text(model));
  print_line("activation", activation_text(model));
  if (model.shared.num_experts != 0) {
    print_line("shared expert",
               fmt::format("intermediate {}{}{}", model.shared.intermediate, model.has_shared_gate ? ", gated" : "",
                           model.averages_shared ? ", halved" : ""));
  }
  print_line("tensors", found.checked.empty() ? "none read; the formats are the config's"
                                              : "checked for layers " + to_ranges(found.checked));
  for (const LayerGroup& group : found.groups) print_group(model, group, read_rate);
}

// The shortest decimal that gives this float: 2.827, where widening it would print 2.8269999027252197.
double as_written(float value) { return std::stod(fmt::format("{}", value)); }

Json indices(const std::vector<MoeLayer>& layers) {
  Json list = Json::array();
  for (const MoeLayer& layer : layers) list.push_back(layer.index);
  return list;
}

Json format_json(const ExpertSet& set) {
  Json format = {{"name", wd_format_name(set.quantization.format)}, {"group_size", set.quantization.group_size}};
  if (!set.widened.empty()) format["widened_from"] = set.widened;
  return format;
}

Json limit_json(float limit) { return limit == 0 ? Json() : Json(as_written(limit)); }

Json routing_json(const Model& model) {
  if (model.experts_only) return nullptr;
  const wd_router& router = model.router;
  const bool grouped = router.num_groups > 1;
  return {{"scoring", kScorings.at(router.scoring)},
          {"logit_bias", model.has_logit_bias},
          {"selection_bias", model.has_selection_bias},
          {"groups", grouped ? router.num_groups : 1},
          {"kept_groups", grouped ? router.kept_groups : 1},
          {"group_score", grouped ? Json(kGroupScores.at(router.group_score)) : Json()},
          {"renormalize", router.renormalize != 0},
          {"scale", as_written(router.scale)},
          {"jitter", as_written(router.jitter)},
          {"weight_on_input", model.experts.weight_on_input != 0}};
}

Json group_json(const Model& model, const LayerGroup& group, double read_rate) {
  const MoeLayer& first = group.layers.front();
  const TokenBytes& bytes = group.bytes;
  return {{"layers", indices(group.layers)},
          {"has_router", first.has_router},
          {"experts", first.experts.count},
          {"intermediate", first.experts.width},
          {"shared_intermediate", first.shared.width},
          {"top_k", first.top_k},
          {"limit", limit_json(first.experts.limit)},
          {"shared_limit", limit_json(first.shared.limit)},
          {"format", format_json(first.experts)},
          {"shared_format", model.shared.num_experts != 0 ? format_json(first.shared) : Json()},
          {"bytes_per_token",
           {{"experts", bytes.experts}, {"shared", bytes.shared}, {"router", bytes.router}, {"total", bytes.total()}}},
          {"floor_us", floor_microseconds(bytes, read_rate)}};
}

void print_json(const Survey& found, double read_rate) {
  const Model& model = found.model;
  const wd_experts& experts = model.experts;
  Json groups = Json::array();
  for (const LayerGroup& group : found.groups) groups.push_back(group_json(model, group, read_rate));
  const Json activation = {{"kind", kActivations.at(experts.activation)},
                           {"alpha", experts.alpha == 0 ? 1 : as_written(experts.alpha)},
                           {"beta", as_written(experts.beta)},
                           {"limit", limit_json(experts.limit)}};
  const Json report = {{"version", 1},
                       {"family", model.family_name},
                       {"layers", model.layers},
                       {"moe_layers", indices(model.moe_layers)},
                       {"hidden", experts.hidden},
                       {"intermediate", experts.intermediate},
                       {"experts", experts.num_experts},
                       {"top_k", model.top_k},
                       {"routing", routing_json(model)},
                       {"activation", activation},
                       {"expert_bias", model.has_expert_bias},
                       {"shared_intermediate", model.shared.intermediate},
                       {"shared_gate", model.has_shared_gate},
                       {"shared_halved", model.averages_shared},
                       {"checked_layers", indices(found.checked)},
                       {"read_rate_tb_s", read_rate},
                       {"layer_groups", groups}};
  fmt::print("{}\n", report.dump());
}

int inspect(const Options& options) {
  require(std::isfinite(options.read_rate) && options.read_rate > 0, "--read-rate is {}; it must be positive",
          options.read_rate);
  const Survey found = survey(checkpoint::locate(options.checkpoint));
  (options.json ? print_json : print_text)(found, options.read_rate);
  for (const LayerGroup& group : found.groups) {
    for (const std::string& notice : group.notices) notify(notice);
  }
  return 0;
}

Action declare(Arguments& arguments) {
  const auto options = std::make_shared<Options>();
  arguments.add(
      "CHECKPOINT_DIR", options->checkpoint,
      "A Hugging Face checkpoint: its folder, its config.json alone, or its name if it is in the local cache");
  arguments.add("--json", options->json, "Print one JSON object");
  arguments.add("--read-rate", options->read_rate,
                "The memory's read rate in TB/s, for the floor; an H100's by default");
  return [options] { return inspect(*options); };
}

const Command kInspect("inspect", "Describe a checkpoint's MoE blocks", declare);

}  // namespace
}  // namespace wd::cli
