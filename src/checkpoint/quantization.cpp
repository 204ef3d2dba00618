#include "checkpoint/quantization.h"

#include <algorithm>
#include <bit>
#include <cctype>
#include <cstdint>
#include <optional>

namespace wd::checkpoint {
namespace {

constexpr const char* kReordered = "weights reordered by activation are not supported";

std::string lower_case(std::string text) {
  for (char& letter : text) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return text;
}

int size_or(const Config& value, int absent) { return value.integer_or(absent, -1, WD_MAX_WIDTH); }

Quantization with_group(wd_format format, int group, const Config& given) {
  if (size_or(given, group) != group) given.unsupported("this format's groups have " + std::to_string(group));
  return {format};
}

Quantization int4(const Config& bits, const Config& group_size, int default_group, bool symmetric) {
  if (size_or(bits, 0) != 4) bits.unsupported("only 4-bit integers are supported");
  const int group = size_or(group_size, default_group);
  if (group != -1 && (group < 32 || !std::has_single_bit(static_cast<uint32_t>(group)))) {
    group_size.unsupported("INT4 groups are a power of two from 32, or -1");
  }
  return {symmetric ? WD_FORMAT_INT4 : WD_FORMAT_INT4_ZP, group};
}

Quantization fp8_blocks(const Config& block) {
  if (!block.present()) return {WD_FORMAT_FP8_TENSOR};
  std::vector<int> sizes;
  for (const Config& size : block.items()) sizes.push_back(size_or(size, 0));
  if (sizes == std::vector{128, 128}) return {WD_FORMAT_FP8_BLOCK};
  if (sizes == std::vector{1, 32}) return {WD_FORMAT_MXFP8};
  block.unsupported("the supported FP8 blocks are [128, 128] and [1, 32]");
}

Quantization fp8(const Config& config) {
  if (config["fmt"].text_or("e4m3").find("e4m3") == std::string::npos) config["fmt"].unsupported("FP8 must be E4M3");
  return fp8_blocks(config["weight_block_size"]);
}

Quantization awq(const Config& config) {
  const Config version = config["version"].otherwise(config["format"]);
  if (lower_case(version.text_or("gemm")) != "gemm") version.unsupported("only AWQ's GEMM layout is supported");
  return int4(config["bits"], config["group_size"], 128, false);
}

Quantization modelopt(const Config& config) {
  const std::string algorithm = lower_case(config["quant_algo"].text_or("none"));
  if (algorithm == "none") return {};
  if (algorithm == "fp8") return {WD_FORMAT_FP8_TENSOR};
  if (algorithm == "fp8_per_channel_per_token") return {WD_FORMAT_FP8_CHANNEL};
  if (algorithm == "mxfp8") return with_group(WD_FORMAT_MXFP8, 32, config["group_size"]);
  if (algorithm == "nvfp4" || algorithm == "w4a16_nvfp4") return with_group(WD_FORMAT_NVFP4, 16, config["group_size"]);
  config["quant_algo"].unsupported(
      "the supported algorithms are FP8, FP8_PER_CHANNEL_PER_TOKEN, MXFP8, NVFP4 and W4A16_NVFP4");
}

Quantization compressed_integers(const Config& weights) {
  const Config order = weights["actorder"];
  if (order.is_text() ? order.text() == "group" || order.text() == "dynamic" : order.flag_or(false)) {
    order.unsupported(kReordered);
  }
  const Config strategy = weights["strategy"];
  if (strategy.text_or("group") != "group" && strategy.text() != "channel") {
    strategy.unsupported("INT4 scales must be by group or by channel");
  }
  return int4(weights["num_bits"], weights["group_size"], -1, weights["symmetric"].flag_or(true));
}

Quantization compressed_floats(const Config& weights) {
  if (!weights["symmetric"].flag_or(true)) weights["symmetric"].unsupported("floating-point formats are symmetric");
  const int bits = size_or(weights["num_bits"], 8);
  const Config group = weights["group_size"];
  if (bits == 4)
    return size_or(group, 0) == 16 ? Quantization{WD_FORMAT_NVFP4} : with_group(WD_FORMAT_MXFP4, 32, group);
  if (bits != 8) weights["num_bits"].unsupported("floating-point weights have 4 or 8 bits");
  const std::string strategy = weights["strategy"].text_or("tensor");
  if (strategy == "tensor") return {WD_FORMAT_FP8_TENSOR};
  if (strategy == "channel") return {WD_FORMAT_FP8_CHANNEL};
  if (strategy == "block") return fp8_blocks(weights["block_structure"]);
  if (strategy == "group") return with_group(WD_FORMAT_MXFP8, 32, group);
  weights["strategy"].unsupported("FP8 scales must be by tensor, channel, block or group");
}

Quantization compressed(const Config& weights) {
  if (!weights.present()) return {};
  const std::string type = weights["type"].text_or("int");
  if (type != "int" && type != "float") weights["type"].unsupported("the known types are int and float");
  return type == "int" ? compressed_integers(weights) : compressed_floats(weights);
}

}  // namespace

QuantizationConfig::QuantizationConfig(const Config& config) {
  if (config.keys().empty()) return;
  for (const char* key : {"modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules"}) {
    ignored_.add_list(config[key]);
  }
  const Config given = config["quant_method"];
  const std::string method = lower_case(config["quant_algo"].present() ? "modelopt" : given.text());
  if (method == "fp8") {
    otherwise_ = [config] { return fp8(config); };
  } else if (method == "mxfp8" || method == "mxfp4") {
    otherwise_ = [method] { return Quantization{method == "mxfp8" ? WD_FORMAT_MXFP8 : WD_FORMAT_MXFP4}; };
  } else if (method == "awq") {
    otherwise_ = [config] { return awq(config); };
  } else if (method == "gptq") {
    add_gptq(config);
  } else if (method == "modelopt") {
    add_modelopt(config);
  } else if (method == "compressed-tensors") {
    add_compressed_tensors(config);
  } else {
    given.unsupported("the supported methods are fp8, mxfp8, mxfp4, compressed-tensors, modelopt, gptq and awq");
  }
}

void QuantizationConfig::add_compressed_tensors(const Config& config) {
  const Config transforms = config["transform_config"];
  if (!transforms["config_groups"].keys().empty()) transforms.unsupported("rotated weights are not supported");
  const Config sparsity = config["sparsity_config"]["format"];
  if (sparsity.text_or("dense") != "dense") sparsity.unsupported("sparse storage is not supported");

  const Config groups = config["config_groups"];
  for (const std::string& name : groups.keys()) {
    const Config targets = groups[name]["targets"];
    targets_.add_list(targets, rules_.size());
    rules_.emplace_back([weights = groups[name]["weights"]] { return compressed(weights); });
    if (std::ranges::count(targets.texts(), "Linear") > 0) otherwise_ = rules_.back();
  }
}

void QuantizationConfig::add_modelopt(const Config& config) {
  if (lower_case(config["quant_algo"].text_or("")) != "mixed_precision") {
    otherwise_ = [config] { return modelopt(config); };
    return;
  }
  const Config layers = config["quantized_layers"];
  for (const std::string& name : layers.keys()) {
    targets_.add(name, layers, rules_.size());
    rules_.emplace_back([layer = layers[name]] { return modelopt(layer); });
  }
}

void QuantizationConfig::add_gptq(const Config& config) {
  const Config layout = config["checkpoint_format"].otherwise(config["format"]);
  const std::string name = lower_case(layout.text_or("gptq"));
  if (name != "gptq" && name != "gptq_v2") layout.unsupported("the supported layouts are gptq and gptq_v2");
  gptq_zeros_ = name == "gptq" ? GptqZeros::kLessOne : GptqZeros::kPlain;

  // `changes` holds what one module does differently.
  const auto reader = [&config](const Config& changes) -> Reader {
    return [config, changes] {
      const auto value = [&](const char* key) { return changes[key].otherwise(config[key]); };
      const Quantization format = int4(value("bits"), value("group_size"), 128, value("sym").flag_or(true));
      if (value("desc_act").flag_or(false) && format.group_size != -1 && !value("static_groups").flag_or(false)) {
        value("desc_act").unsupported(kReordered);
      }
      return format;
    };
  };
  otherwise_ = reader({});
  const Config exceptions = config["dynamic"];
  for (const std::string& key : exceptions.keys()) {
    if (key.starts_with("-:")) {
      ignored_.add("re:" + key.substr(2), exceptions);
    } else {
      targets_.add("re:" + key.substr(key.starts_with("+:") ? 2 : 0), exceptions, rules_.size());
      rules_.push_back(reader(exceptions[key]));
    }
  }
}

Quantization QuantizationConfig::of(std::span<const std::string> names) const {
  if (ignored_.match(names)) return {};
  const std::optional<size_t> rule = targets_.match(names);
  return rule ? rules_[*rule]() : otherwise_();
}

}  // namespace wd::checkpoint
