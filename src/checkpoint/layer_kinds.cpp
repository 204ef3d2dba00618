#include "checkpoint/layer_kinds.h"

#include <fmt/core.h>

#include <string>

namespace wd::checkpoint {
namespace {

using Kinds = std::vector<LayerKind>;

constexpr int kDefaultHashLayers = 3;

int layer_count(const Config& config) { return config["num_hidden_layers"].integer(1, kMaxLayers); }

template <class Predicate>
Kinds moe_where(const Config& config, const Predicate& is_moe, LayerKind otherwise = LayerKind::kDense) {
  Kinds kinds(static_cast<size_t>(layer_count(config)));
  for (size_t layer = 0; layer < kinds.size(); ++layer) {
    kinds[layer] = is_moe(static_cast<int>(layer)) ? LayerKind::kMoe : otherwise;
  }
  return kinds;
}

Kinds all_of_kind(const Config& config, LayerKind kind) {
  Kinds kinds(static_cast<size_t>(layer_count(config)), kind);
  return kinds;
}

Kinds with_listed(Kinds kinds, const Config& list, LayerKind kind) {
  for (const Config& item : list.items()) {
    const auto layer = static_cast<size_t>(item.integer(0, kMaxLayers));
    if (layer < kinds.size()) kinds[layer] = kind;
  }
  return kinds;
}

Kinds from_mlp_types(const Config& config) {
  const Config list = config["mlp_layer_types"];
  const auto count = static_cast<size_t>(layer_count(config));
  Kinds kinds;
  for (const Config& item : list.items()) {
    const std::string type = item.text();
    if (type == "dense") {
      kinds.push_back(LayerKind::kDense);
    } else if (type == "hash_moe") {
      kinds.push_back(LayerKind::kHashMoe);
    } else if (type == "sparse" || type == "moe") {
      kinds.push_back(LayerKind::kMoe);
    } else {
      item.unsupported("the known types are dense, sparse, moe and hash_moe");
    }
  }
  if (kinds.size() < count) list.reject(fmt::format("it must have an entry for each of {} layers", count));
  kinds.resize(count);
  return kinds;
}

Kinds from_block_types(const Config& config) {
  const Config list = config["layers_block_type"];
  const Config pattern = config["hybrid_override_pattern"];
  Kinds kinds;
  for (const std::string& type : list.texts()) kinds.push_back(type == "moe" ? LayerKind::kMoe : LayerKind::kDense);
  if (!list.present()) {
    for (const char letter : pattern.text()) kinds.push_back(letter == 'E' ? LayerKind::kMoe : LayerKind::kDense);
  }
  if (kinds.size() > kMaxLayers) list.otherwise(pattern).reject(fmt::format("the limit is {} layers", kMaxLayers));
  return kinds;
}

// Step's moe_layers_enum, as in "3,4,5".
Kinds from_enumeration(const Config& config) {
  const Config given = config["moe_layers_enum"];
  if (given.is_list()) return with_listed(all_of_kind(config, LayerKind::kDense), given, LayerKind::kMoe);
  std::string listed = "," + given.text() + ",";
  std::erase(listed, ' ');
  return moe_where(config, [&](int layer) { return listed.find(fmt::format(",{},", layer)) != std::string::npos; });
}

Kinds after_dense_layers(const Family& family, const Config& config) {
  if (config["moe_layers_enum"].present()) return from_enumeration(config);
  const Config frequency = config["moe_layer_freq"];
  if (frequency.is_list())
    return moe_where(config, [&](int layer) { return frequency.for_layer(layer).flag_or(false); });
  const Config dense = config["first_k_dense_replace"].otherwise(config["num_dense_layers"]);
  const int first = dense.integer_or(family.dense_layers, 0, kMaxLayers);
  const int period = frequency.integer_or(1, 1, kMaxLayers);
  return moe_where(config, [&](int layer) { return layer >= first && layer % period == 0; });
}

Kinds in_range(const Config& config) {
  const int first = config["moe_layer_start_index"].integer_or(1, 0, kMaxLayers);
  const int last = config["moe_layer_end_index"].integer_or(-1, -1, kMaxLayers);
  const int step = config["moe_layer_interval"].integer_or(1, 1, kMaxLayers);
  return moe_where(config,
                   [&](int layer) { return (layer + 1) % step == 0 && layer >= first && (last < 0 || layer <= last); });
}

Kinds after_hash_layers(const Config& config) {
  const int first = config["num_hash_layers"].integer_or(kDefaultHashLayers, 0, kMaxLayers);
  return moe_where(config, [&](int layer) { return layer >= first; }, LayerKind::kHashMoe);
}

Kinds every_step(const Config& config, const char* step_key) {
  const int step = config[step_key].integer_or(1, 1, kMaxLayers);
  return moe_where(config, [&](int layer) { return (layer + 1) % step == 0; });
}

}  // namespace

std::vector<LayerKind> layer_kinds(const Family& family, const Config& config) {
  switch (family.layers) {
    case LayerRule::kSparseStep:
      return with_listed(every_step(config, "decoder_sparse_step"), config["mlp_only_layers"], LayerKind::kDense);
    case LayerRule::kDenseFirst:
      return config["mlp_layer_types"].present() ? from_mlp_types(config) : after_dense_layers(family, config);
    case LayerRule::kRange:
      return in_range(config);
    case LayerRule::kHashFirst:
      return config["mlp_layer_types"].present() ? from_mlp_types(config) : after_hash_layers(config);
    case LayerRule::kInterleaved:
      if (!config["moe_layers"].present()) return every_step(config, "interleave_moe_layer_step");
      return with_listed(all_of_kind(config, LayerKind::kDense), config["moe_layers"], LayerKind::kMoe);
    case LayerRule::kHybrid:
      return from_block_types(config);
    case LayerRule::kAll:
      break;
  }
  return all_of_kind(config, LayerKind::kMoe);
}

}  // namespace wd::checkpoint
