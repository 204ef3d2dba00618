#include "checkpoint/declared.h"

#include <fmt/core.h>

#include <bit>
#include <cctype>
#include <vector>

namespace wd::checkpoint {
namespace {

int size_or(const Config& value, int absent) { return value.integer_or(absent, -1, WD_MAX_WIDTH); }

Declared with_group(wd_format format, int group, const Config& given) {
  if (size_or(given, group) != group) given.unsupported("this format's groups have " + std::to_string(group));
  return declared_as(format);
}

Declared with_odd_block(wd_format format, ScaleBlock block) {
  Declared declared = declared_as(format);
  declared.odd_block = block;
  declared.obstacle = blocks_of(block);
  return declared;
}

// A group of -1 or 0 is a whole row.
Declared integers(int bits, int group, bool symmetric) {
  const wd_format format = symmetric ? WD_FORMAT_INT4 : WD_FORMAT_INT4_ZP;
  const bool is_odd = group > 0 && (group < 32 || !std::has_single_bit(static_cast<uint32_t>(group)));
  Declared declared = is_odd ? with_odd_block(format, {1, group}) : declared_as(format);
  if (!is_odd) declared.quantization.group_size = group > 0 ? group : -1;
  declared.bits = bits;
  if (bits != 4) declared.obstacle = integers_of(bits);
  return declared;
}

int integer_bits(const Config& bits) {
  const int count = size_or(bits, 0);
  if (count < 1 || count > 8) bits.unsupported("integer weights have 1 to 8 bits");
  return count;
}

Declared fp8_blocks(const Config& block) {
  if (!block.present()) return declared_as(WD_FORMAT_FP8_TENSOR);
  std::vector<int> sizes;
  for (const Config& size : block.items()) sizes.push_back(size.integer(1, WD_MAX_WIDTH));
  if (sizes.size() != 2) block.reject("it must be a height and a width");
  if (sizes == std::vector{128, 128}) return declared_as(WD_FORMAT_FP8_BLOCK);
  if (sizes == std::vector{1, 32}) return declared_as(WD_FORMAT_MXFP8);
  return with_odd_block(WD_FORMAT_FP8_BLOCK, {sizes[0], sizes[1]});
}

Declared fp8_groups(const Config& group_size) {
  const int group = group_size.integer_or(32, 1, WD_MAX_WIDTH);
  return group == 32 ? declared_as(WD_FORMAT_MXFP8) : with_odd_block(WD_FORMAT_FP8_CHANNEL, {1, group});
}

Declared fp4(const Config& group) {
  return size_or(group, 0) == 16 ? declared_as(WD_FORMAT_NVFP4) : with_group(WD_FORMAT_MXFP4, 32, group);
}

Declared compressed_integers(const Config& weights) {
  Declared declared = integers(integer_bits(weights["num_bits"]), size_or(weights["group_size"], -1),
                               weights["symmetric"].flag_or(true));
  const Config order = weights["actorder"];
  if (order.is_text() ? order.text() == "group" || order.text() == "dynamic" : order.flag_or(false)) {
    declared.obstacle = kReordered;
  }
  return declared;
}

Declared compressed_floats(const Config& weights) {
  if (!weights["symmetric"].flag_or(true)) weights["symmetric"].unsupported("floating-point formats are symmetric");
  const int bits = size_or(weights["num_bits"], 8);
  if (bits == 4) return fp4(weights["group_size"]);
  if (bits != 8) weights["num_bits"].unsupported("floating-point weights have 4 or 8 bits");
  const std::string strategy = weights["strategy"].text_or("tensor");
  if (strategy == "tensor") return declared_as(WD_FORMAT_FP8_TENSOR);
  if (strategy == "channel") return declared_as(WD_FORMAT_FP8_CHANNEL);
  if (strategy == "block") return fp8_blocks(weights["block_structure"]);
  if (strategy == "group") return fp8_groups(weights["group_size"]);
  weights["strategy"].unsupported("FP8 scales must be by tensor, channel, block or group");
}

Declared quark_fp8(const Config& weights) {
  const std::string scheme = weights["qscheme"].text_or("per_tensor");
  if (scheme == "per_block") return fp8_blocks(weights["block_size"]);
  if (scheme == "per_group") return fp8_groups(weights["group_size"]);
  return declared_as(scheme == "per_channel" ? WD_FORMAT_FP8_CHANNEL : WD_FORMAT_FP8_TENSOR);
}

}  // namespace

std::string integers_of(int bits) { return fmt::format("{}-bit integers", bits); }
std::string blocks_of(ScaleBlock block) { return fmt::format("a scale for each {} x {}", block.rows, block.columns); }

std::string lower_case(std::string text) {
  for (char& letter : text) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return text;
}

Declared declared_as(wd_format format) {
  Declared declared;
  declared.quantization = {format};
  return declared;
}

Declared declared_by_fp8(const Config& config) {
  Declared declared = fp8_blocks(config["weight_block_size"]);
  if (config["fmt"].text_or("").find("e5m2") != std::string::npos) declared.obstacle = kE5m2Codes;
  return declared;
}

Declared declared_by_modelopt(const Config& algorithm, const Config& group_size) {
  const std::string name = lower_case(algorithm.text_or("none"));
  if (name == "none") return {};
  if (name == "fp8") return declared_as(WD_FORMAT_FP8_TENSOR);
  if (name == "fp8_per_channel_per_token") return declared_as(WD_FORMAT_FP8_CHANNEL);
  if (name == "fp8_pb_wo" || name == "fp8_pb_real") return declared_as(WD_FORMAT_FP8_BLOCK);
  if (name == "mxfp8") return with_group(WD_FORMAT_MXFP8, 32, group_size);
  if (name.ends_with("mxfp4") || name == "w4a8_mxfp4_fp8") return with_group(WD_FORMAT_MXFP4, 32, group_size);
  if (name == "nvfp4" || name == "w4a16_nvfp4") return with_group(WD_FORMAT_NVFP4, 16, group_size);
  if (name == "w8a16") return integers(8, -1, true);
  algorithm.unsupported("its layout is not known");
}

Declared declared_by_compressed_tensors(const Config& weights) {
  if (!weights.present()) return {};
  const std::string type = weights["type"].text_or("int");
  if (type != "int" && type != "float") weights["type"].unsupported("the known types are int and float");
  return type == "int" ? compressed_integers(weights) : compressed_floats(weights);
}

Declared declared_by_quark(const Config& weights) {
  if (!weights.present()) return {};
  if (weights.is_list()) weights.unsupported("weights quantised in stages are not known");
  const std::string type = weights["dtype"].text();
  if (type == "fp4") return fp4(weights["group_size"]);
  if (type == "int8") return integers(8, size_or(weights["group_size"], -1), true);
  if (type == "int4" || type == "uint4") return integers(4, size_or(weights["group_size"], -1), false);
  if (type != "fp8_e4m3" && type != "fp8_e5m2") weights["dtype"].unsupported("its layout is not known");
  Declared declared = quark_fp8(weights);
  if (type == "fp8_e5m2") declared.obstacle = kE5m2Codes;
  return declared;
}

Declared declared_by_gptq(const Config& config, const Config& changes, bool may_be_symmetric) {
  const auto value = [&](const char* key) { return changes[key].otherwise(config[key]); };
  if (size_or(value("bits"), 0) >= 16) return {};
  const Config type = value("data_type");
  if (!type.text_or("int").starts_with("int")) type.unsupported("only the tensors can tell its layout");
  Declared declared = integers(integer_bits(value("bits")), size_or(value("group_size"), 128),
                               may_be_symmetric && value("sym").flag_or(true));
  const bool is_grouped = declared.quantization.group_size != -1;
  if (value("desc_act").flag_or(false) && is_grouped && !value("static_groups").flag_or(false)) {
    declared.obstacle = kReordered;
  }
  return declared;
}

}  // namespace wd::checkpoint
