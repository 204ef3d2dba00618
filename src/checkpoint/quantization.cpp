#include "checkpoint/quantization.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "base/error.h"

namespace wd::checkpoint {
namespace {

// Their inputs would have to be rotated too.
void refuse_rotations(const Config& config) {
  constexpr const char* kRotated = "rotated weights are not supported";
  if (!config["transform_config"]["config_groups"].keys().empty()) config["transform_config"].unsupported(kRotated);
  for (const char* key : {"hadamard_config", "rotation_config", "hadamard_group_size"}) {
    if (config[key].present()) config[key].unsupported(kRotated);
  }
  if (!config["algo_config"].is_list()) return;
  for (const Config& algorithm : config["algo_config"].items()) {
    for (const char* key : {"online_r1_rotation", "r3", "r4"}) {
      if (algorithm[key].flag_or(false)) algorithm[key].unsupported(kRotated);
    }
  }
}

// The names that a config may give to one projection under `part` of a layer.
std::vector<std::string> module_names(std::span<const Site> sites, std::string Site::* part) {
  const bool routed = part == &Site::experts;
  std::vector<std::string> names;
  for (const Site& site : sites) {
    for (const char* projection : {"down_proj", "w2"}) names.push_back(site.*part + (routed ? "0." : "") + projection);
  }
  return names;
}

}  // namespace

QuantizationConfig::QuantizationConfig(const Config& config, const Config& modelopt_file, const Config& expert_dtype) {
  const Config given = config.keys().empty() ? modelopt_file : config;
  if (given.keys().empty()) return;
  refuse_rotations(given);
  const std::string method = lower_case(given["quant_method"].text_or(""));

  // Some models come in FP8 with routed experts of their own format, and ModelOpt then converts those alone. What it
  // leaves out stays in FP8.
  const Config modelopt = given["quant_algo"].present() ? given : modelopt_file;
  if ((method == "fp8" || method == "mxfp8") && (given["moe_quant_algo"].present() || expert_dtype.present())) {
    const Config named =
        given["moe_quant_algo"].otherwise(modelopt["moe_quant_algo"]).otherwise(modelopt["quant_algo"]);
    const bool by_layer = lower_case(named.text_or("")) == "mixed_precision";
    if (named.present() && !by_layer) {
      routed_ = [named, modelopt] { return declared_by_modelopt(named, modelopt["group_size"]); };
    } else if (by_layer) {
      add_modelopt(modelopt);
    } else if (expert_dtype.text() == "fp4") {
      routed_ = [] { return declared_as(WD_FORMAT_MXFP4); };
    }
    for (const char* key : {"modules_to_not_convert", "ignored_layers"}) ignored_.add_list(given[key]);
    add_method(given, method);
    return;
  }
  for (const char* key : {"modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules", "exclude"}) {
    ignored_.add_list(given[key]);
  }
  add_method(given, given["quant_algo"].present() ? "modelopt" : method);
}

void QuantizationConfig::add_method(const Config& config, const std::string& method) {
  if (method == "fp8") {
    otherwise_ = [config] { return declared_by_fp8(config); };
  } else if (method == "mxfp8" || method == "mxfp4") {
    otherwise_ = [method] { return declared_as(method == "mxfp8" ? WD_FORMAT_MXFP8 : WD_FORMAT_MXFP4); };
  } else if (method == "awq") {
    const Config version = config["version"].otherwise(config["format"]);
    if (lower_case(version.text_or("gemm")) != "gemm") version.unsupported("only AWQ's GEMM layout is supported");
    otherwise_ = [config] { return declared_by_gptq(config, {}, false); };
  } else if (method == "gptq") {
    add_gptq(config);
  } else if (method.ends_with("auto-round")) {
    add_auto_round(config);
  } else if (method == "quark") {
    add_quark(config);
  } else if (method == "modelopt") {
    add_modelopt(config);
  } else if (method == "compressed-tensors") {
    add_compressed_tensors(config);
  } else {
    otherwise_ = [config]() -> Declared { config["quant_method"].unsupported("its layout is not known"); };
  }
}

void QuantizationConfig::add_rule(const std::string& pattern, const Config& source, Reader reader) {
  targets_.add(pattern, source, rules_.size());
  rules_.push_back(std::move(reader));
}

void QuantizationConfig::add_compressed_tensors(const Config& config) {
  const Config sparsity = config["sparsity_config"]["format"];
  if (sparsity.text_or("dense") != "dense") sparsity.unsupported("sparse storage is not supported");

  const Config groups = config["config_groups"];
  for (const std::string& name : groups.keys()) {
    const Config targets = groups[name]["targets"];
    targets_.add_list(targets, rules_.size());
    rules_.emplace_back([weights = groups[name]["weights"]] { return declared_by_compressed_tensors(weights); });
    if (std::ranges::count(targets.texts(), "Linear") > 0) otherwise_ = rules_.back();
  }
}

void QuantizationConfig::add_modelopt(const Config& config) {
  const auto reader = [](const Config& part) -> Reader {
    return [part] { return declared_by_modelopt(part["quant_algo"], part["group_size"]); };
  };
  if (lower_case(config["quant_algo"].text_or("")) != "mixed_precision") {
    otherwise_ = reader(config);
    return;
  }
  const Config layers = config["quantized_layers"];
  for (const std::string& name : layers.keys()) add_rule(name, layers, reader(layers[name]));
}

void QuantizationConfig::add_gptq(const Config& config) {
  const Config layout = config["checkpoint_format"].otherwise(config["format"]);
  const std::string name = lower_case(layout.text_or("gptq"));
  if (name != "gptq" && name != "gptq_v2") layout.unsupported("the supported layouts are gptq and gptq_v2");
  gptq_zeros_ = name == "gptq" ? GptqZeros::kLessOne : GptqZeros::kPlain;

  otherwise_ = [config] { return declared_by_gptq(config, {}, true); };
  const Config exceptions = config["dynamic"];
  for (const std::string& key : exceptions.keys()) {
    if (key.starts_with("-:")) {
      ignored_.add("re:" + key.substr(2), exceptions);
    } else {
      add_rule("re:" + key.substr(key.starts_with("+:") ? 2 : 0), exceptions,
               [config, changes = exceptions[key]] { return declared_by_gptq(config, changes, true); });
    }
  }
}

void QuantizationConfig::add_auto_round(const Config& config) {
  const std::string packing = config["packing_format"].text_or("");
  if (packing == "auto_round:auto_gptq") gptq_zeros_ = GptqZeros::kLessOne;
  if (packing == "auto_round" || packing == "auto_round:gptqmodel") gptq_zeros_ = GptqZeros::kPlain;
  const bool as_gptq = packing.find("awq") == std::string::npos;
  otherwise_ = [config, as_gptq] { return declared_by_gptq(config, {}, as_gptq); };
  const Config exceptions = config["extra_config"];
  for (const std::string& key : exceptions.keys()) {
    const bool is_pattern = key.find_first_of("*\\") != std::string::npos;
    add_rule((is_pattern ? "re:" : "") + key, exceptions,
             [config, changes = exceptions[key], as_gptq] { return declared_by_gptq(config, changes, as_gptq); });
  }
}

void QuantizationConfig::add_quark(const Config& config) {
  const Config usual = config["global_quant_config"]["weight"];
  otherwise_ = [usual] { return declared_by_quark(usual); };
  const Config layers = config["layer_quant_config"];
  for (const std::string& name : layers.keys()) {
    add_rule(name, layers, [weights = layers[name]["weight"]] { return declared_by_quark(weights); });
  }
  const std::string type = usual.is_list() ? "" : usual["dtype"].text_or("");
  if (type != "int4" && type != "uint4") return;
  const Config order = config["export"]["pack_method"];
  if (order.text_or("reorder") != "reorder") order.unsupported("Quark's INT4 is read only as reorder packs it");
  quark_integers_ = type == "int4" ? QuarkIntegers::kSigned : QuarkIntegers::kUnsigned;
}

Declared QuantizationConfig::read(const Reader& reader) {
  try {
    return reader();
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kUnsupported) throw;
    Declared unknown;
    unknown.doubt = error.what();
    return unknown;
  }
}

Declared QuantizationConfig::of(std::span<const std::string> names) const {
  if (ignored_.match(names)) return {};
  const std::optional<size_t> rule = targets_.match(names);
  return read(rule ? rules_[*rule] : otherwise_);
}

Declared QuantizationConfig::of_experts(std::span<const Site> sites) const {
  const std::vector<std::string> names = module_names(sites, &Site::experts);
  return routed_ && !ignored_.match(names) ? read(routed_) : of(names);
}

Declared QuantizationConfig::of_shared(std::span<const Site> sites) const {
  return of(module_names(sites, &Site::shared));
}

}  // namespace wd::checkpoint
