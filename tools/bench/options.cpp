#include "bench/options.h"

#include <algorithm>
#include <charconv>
#include <filesystem>

#include "base/error.h"
#include "bench/report.h"
#include "device_choice.h"
#include "format/exceptions.h"
#include "format/formats.h"

namespace wd::bench {
namespace {

constexpr int kMaxReplays = 1000;
constexpr int kMaxThreads = 1024;
constexpr measure::Repeats kCpuRepeats{.calls = 4, .replays = 3};

std::vector<std::string> split(std::string_view list) {
  std::vector<std::string> items(1);
  for (const char letter : list) {
    if (letter == ',') {
      items.emplace_back();
    } else if (letter != ' ' || !items.back().empty()) {
      items.back() += letter;
    }
  }
  return items;
}

std::vector<int> counts_of(const std::string& list, const char* flag, int most) {
  std::vector<int> counts;
  for (const std::string& word : split(list)) {
    int& count = counts.emplace_back();
    const char* end = word.data() + word.size();
    require(std::from_chars(word.data(), end, count).ptr == end && count >= 1 && count <= most,
            "{} has '{}'; it takes whole numbers from 1 to {}", flag, word, most);
  }
  return counts;
}

std::vector<Routing> routings_of(const std::string& list) {
  std::vector<Routing> routings;
  for (const std::string& name : split(list == "both" ? "uniform,skewed" : list)) {
    require(name == "uniform" || name == "skewed", "--routing has '{}'; it takes uniform, skewed or both", name);
    routings.push_back(name == "uniform" ? Routing::kUniform : Routing::kSkewed);
  }
  return routings;
}

std::vector<Variant> variants_of(const Options& options) {
  const std::vector<std::string> tunings = options.tunings.empty() ? std::vector<std::string>(1) : options.tunings;
  const std::string& invariant = options.batch_invariant;
  require(invariant == "off" || invariant == "on" || invariant == "both",
          "--batch-invariant is '{}'; it takes off, on or both", invariant);
  std::vector<Variant> variants;
  for (const std::string& name : split(options.kernels)) {
    const auto* found = std::ranges::find(kKernelNames, name);
    require(found != kKernelNames.end(), "--kernel has '{}'; it takes auto, scalar, tile or grouped", name);
    const auto kernel = static_cast<wd_kernel>(found - kKernelNames.begin());
    for (const std::string& tuning : tunings) {
      if (invariant != "on") variants.push_back({kernel, tuning, false});
      if (invariant != "off") variants.push_back({kernel, tuning, true});
    }
  }
  return variants;
}

std::vector<FormatInfo> formats_of(const std::string& list) {
  if (list == "all") return {all_formats().begin(), all_formats().end()};
  std::vector<FormatInfo> formats;
  for (const std::string& name : split(list)) {
    const auto found = std::ranges::find(all_formats(), name, &FormatInfo::name);
    require(found != all_formats().end(), "--format has '{}'; it takes {} or all", name, format_names());
    formats.push_back(*found);
  }
  return formats;
}

Model named_model(const std::string& name) {
  if (const std::optional<Model> preset = find_preset(name)) return *preset;
  std::error_code ignored;
  require(std::filesystem::exists(name, ignored), "'{}' is neither a file nor a preset; the presets are {}", name,
          preset_list());
  return checkpoint::read_model(name);
}

std::vector<Layer> shapes_of(const Options& options) {
  std::vector<Layer> layers;
  for (const std::string& name : options.models) layers.push_back({name, named_model(name)});
  const std::array sizes{options.hidden, options.intermediate, options.experts, options.top_k};
  if (sizes != std::array<int, 4>{}) {
    require(std::ranges::min(sizes) > 0, "--hidden, --intermediate, --experts and --top-k must all be positive");
    layers.push_back({"custom", plain_model(options.hidden, options.intermediate, options.experts, options.top_k)});
  }
  if (layers.empty()) layers.push_back({"qwen3-30b", named_model("qwen3-30b")});
  return layers;
}

bool suits(const FormatInfo& format, const Model& model) {
  const std::array widths{model.experts.hidden, model.experts.intermediate, model.shared.intermediate};
  return std::ranges::all_of(widths, [&](int width) {
    return width % format.column_multiple == 0 && (!format.exceptions || width <= kWidestPackedRow);
  });
}

void set_group_size(wd_experts& experts, int group_size) {
  const FormatInfo& format = format_info(experts.format);
  if (group_size != 0) experts.group_size = group_size;
  if (format.block_columns != kCallersGroup) experts.group_size = 0;
  block_columns(format, experts.group_size);  // throws for a size that the format does not take
}

}  // namespace

std::vector<Layer> layers_of(const Options& options) {
  std::vector<Layer> layers;
  for (Layer layer : shapes_of(options)) {
    layer.model = sharded(layer.model, options.tensor_parallel);
    check_sizes(layer.model);
    require(!(options.block || options.route) || !layer.model.experts_only,
            "{} needs a router, but for {} the routing is supplied", options.route ? "--route" : "--block", layer.name);
    if (options.formats.empty()) {
      layers.push_back(layer);
      continue;
    }
    for (const FormatInfo& format : formats_of(options.formats)) {
      if (options.formats == "all" && !suits(format, layer.model)) continue;
      layer.model.experts.format = layer.model.shared.format = format.id;
      layers.push_back(layer);
    }
  }
  for (Layer& layer : layers) {
    require(options.weights_file.empty() || layer.model.experts.format == WD_FORMAT_BF16_PACKED,
            "--weights needs --format {}, the only one whose speed depends on them", Bf16Packed::kName);
    set_group_size(layer.model.experts, options.group_size);
    set_group_size(layer.model.shared, options.group_size);
  }
  return layers;
}

Settings settings_of(const Options& options) {
  require(options.replays >= 0 && options.replays <= kMaxReplays, "--replays is {}; it must be from 1 to {}",
          options.replays, kMaxReplays);
  require(options.threads >= 0 && options.threads <= kMaxThreads, "--threads is {}; it must be from 1 to {}",
          options.threads, kMaxThreads);
  require(!options.route || !options.block, "--route times the router alone, so it cannot go with --block");
  require(!options.route || options.routings == "uniform", "--routing is '{}', but --route's tokens are always uniform",
          options.routings);
  require(
      options.step || (options.contexts == Options().contexts && options.dense_format.empty() && options.layers == 0),
      "--context, --dense-format and --layers need --step");
  Settings settings;
  settings.device = device_named(options.device);
  settings.threads = options.threads;
  settings.tokens = counts_of(options.tokens, "--tokens", kMaxTokens);
  settings.routings = routings_of(options.routings);
  settings.variants = variants_of(options);
  if (settings.device == WD_DEVICE_CPU) settings.repeats = kCpuRepeats;
  if (options.replays != 0) settings.repeats.replays = options.replays;
  settings.whole_block = options.block;
  settings.router_alone = options.route;
  settings.overlap_launch = options.overlap_launch;
  settings.check = !options.no_check;
  settings.seed = static_cast<uint32_t>(options.seed);
  settings.weights_file = options.weights_file;
  return settings;
}

StepModel step_model_of(const Options& options, const Layer& layer) {
  StepModel model{layer.name, layer.model, decoder_of(layer.name, layer.model)};
  checkpoint::Quantization& dense = model.decoder.format;
  if (layer.model.experts.format == WD_FORMAT_BF16_PACKED) dense = {WD_FORMAT_BF16_PACKED};
  if (!options.dense_format.empty()) {
    const auto found = std::ranges::find(all_formats(), options.dense_format, &FormatInfo::name);
    require(found != all_formats().end(), "--dense-format is '{}'; it takes {}", options.dense_format, format_names());
    dense = {found->id, found->block_columns == kCallersGroup ? options.group_size : 0};
  }
  if (dense.format == WD_FORMAT_BF16_PACKED) model.head_format = WD_FORMAT_BF16_PACKED;
  require(options.layers >= 0 && options.layers <= model.decoder.layers, "--layers is {}; it must be from 1 to {}",
          options.layers, model.decoder.layers);
  return model;
}

StepSettings step_settings_of(const Options& options) {
  require(!options.block && !options.route && options.tensor_parallel == 1 && options.routings == "uniform",
          "--step times a whole model on one device, so it takes no --block, --route, --tensor-parallel or --routing");
  return {settings_of(options), counts_of(options.contexts, "--context", kMaxContext), options.layers};
}

std::string preset_list() {
  std::string list;
  for (const std::string& name : preset_names()) list += (list.empty() ? "" : ", ") + name;
  return list;
}

}  // namespace wd::bench
