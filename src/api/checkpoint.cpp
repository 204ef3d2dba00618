#include <warpdecode/checkpoint.h>

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "api/status.h"
#include "base/error.h"
#include "checkpoint/family.h"
#include "checkpoint/hub_cache.h"
#include "checkpoint/load.h"
#include "ops/arguments.h"

namespace ckpt = wd::checkpoint;

struct wd_model {
  struct TensorNames {
    std::vector<std::string> names;
    std::vector<const char*> pointers;
  };

  wd_model(ckpt::Model described, std::filesystem::path tensors_folder)
      : model(std::move(described)), folder(std::move(tensors_folder)), block_name(model.family->blocks.front()) {
    for (const ckpt::MoeLayer& layer : model.moe_layers) {
      moe_layers.push_back(layer.index);
      top_ks.push_back(layer.top_k);
      blocks.try_emplace(layer.index, model, layer);
    }
  }

  // Plans are made one at a time. The reading that follows needs no lock.
  template <class Planner>
  auto plan(const Planner& planner) const {
    wd::require(!folder.empty(), "this model came from a config's text, and has no tensors");
    const std::scoped_lock lock(mutex);
    if (!checkpoint) checkpoint = std::make_unique<ckpt::Checkpoint>(folder);
    return planner(*checkpoint);
  }

  ckpt::Model model;
  std::filesystem::path folder;
  std::string block_name;
  std::vector<int32_t> moe_layers;
  std::vector<int32_t> top_ks;
  std::map<int, ckpt::BoundBlock> blocks;

  mutable std::mutex mutex;
  mutable std::unique_ptr<ckpt::Checkpoint> checkpoint;
  mutable std::map<int, TensorNames> tensor_names;
};

struct wd_layer {
  std::vector<ckpt::Array> arrays;
  std::optional<ckpt::BoundBlock> block;
  std::string notices;
};

namespace wd {
namespace {

template <class T>
T& non_null(T* pointer, const char* name) {
  require(pointer != nullptr, "{} is null", name);
  return *pointer;
}

// Clears the result first, so that a caller may free it whatever the status.
template <class Handle, class Maker>
wd_status make_handle(Handle** result, const char* name, const Maker& make) {
  return guarded([&] {
    non_null(result, name) = nullptr;
    *result = make().release();
  });
}

}  // namespace
}  // namespace wd

wd_status wd_model_open(const char* path, wd_model** model) {
  return wd::make_handle(model, "model", [&] {
    const std::filesystem::path given = ckpt::locate(&wd::non_null(path, "path"));
    ckpt::Model described = ckpt::read_model(given);
    return std::make_unique<wd_model>(std::move(described), std::filesystem::absolute(ckpt::folder_of(given)));
  });
}

wd_status wd_model_from_config(const char* json, wd_model** model) {
  return wd::make_handle(model, "model", [&] {
    return std::make_unique<wd_model>(ckpt::parse_model(&wd::non_null(json, "json")), std::filesystem::path());
  });
}

wd_status wd_model_from_files(const char* json, const char* const* files, size_t count, wd_model** model) {
  return wd::make_handle(model, "model", [&] {
    wd::require(files != nullptr && count > 0, "files is null or empty");
    std::vector<std::filesystem::path> paths;
    for (const char* file : std::span(files, count)) {
      paths.push_back(std::filesystem::absolute(&wd::non_null(file, "a file's name")));
    }
    auto opened = std::make_unique<wd_model>(ckpt::parse_model(&wd::non_null(json, "json")), paths[0].parent_path());
    opened->checkpoint = std::make_unique<ckpt::Checkpoint>(std::span<const std::filesystem::path>(paths));
    return opened;
  });
}

void wd_model_free(wd_model* model) { delete model; }

wd_status wd_model_describe(const wd_model* model, wd_model_info* info) {
  return wd::guarded([&] {
    const ckpt::Model& described = wd::non_null(model, "model").model;
    const wd_model_info filled{.size = sizeof filled,
                               .family = described.family_name,
                               .block_name = model->block_name.c_str(),
                               .moe_layers = model->moe_layers.data(),
                               .num_moe_layers = static_cast<int32_t>(model->moe_layers.size()),
                               .num_layers = described.layers,
                               .top_k = described.top_k,
                               .has_logit_bias = described.has_logit_bias ? 1 : 0,
                               .has_selection_bias = described.has_selection_bias ? 1 : 0,
                               .has_expert_bias = described.has_expert_bias ? 1 : 0,
                               .has_shared_gate = described.has_shared_gate ? 1 : 0,
                               .averages_shared = described.averages_shared ? 1 : 0,
                               .top_ks = model->top_ks.data()};
    wd::write_sized(info, filled, "info");
  });
}

wd_status wd_model_block(const wd_model* model, int32_t layer, const wd_block** block) {
  return wd::guarded([&] {
    const ckpt::MoeLayer& configured = wd::non_null(model, "model").model.moe_layer(layer);
    configured.require_formats();
    wd::non_null(block, "block") = &model->blocks.at(configured.index).block();
  });
}

wd_status wd_model_tensor_names(const wd_model* model, int32_t layer, const char* const** names, size_t* count) {
  return wd::guarded([&] {
    wd::require(names != nullptr && count != nullptr, "names or count is null");
    wd::non_null(model, "model").plan([&](ckpt::Checkpoint& checkpoint) {
      wd_model::TensorNames& kept = model->tensor_names[model->model.moe_layer(layer).index];
      if (kept.names.empty()) kept.names = ckpt::plan_layer(model->model, checkpoint, layer).sources;
      while (kept.pointers.size() < kept.names.size())
        kept.pointers.push_back(kept.names[kept.pointers.size()].c_str());
      *names = kept.pointers.data();
      *count = kept.pointers.size();
    });
  });
}

wd_status wd_model_experts_bytes(const wd_model* model, int32_t layer, size_t* bytes) {
  return wd::guarded([&] {
    const ckpt::LayerPlan plan = wd::non_null(model, "model").plan([&](ckpt::Checkpoint& checkpoint) {
      return ckpt::plan_layer(model->model, checkpoint, layer);
    });
    wd::non_null(bytes, "bytes") = 0;
    for (const ckpt::ArrayPlan& array : plan.arrays) *bytes += array.name.starts_with("experts") ? array.bytes() : 0;
  });
}

wd_status wd_layer_load(const wd_model* model, int32_t layer, wd_layer** loaded) {
  return wd::make_handle(loaded, "loaded", [&] {
    const ckpt::LayerPlan plan = wd::non_null(model, "model").plan([&](ckpt::Checkpoint& checkpoint) {
      return ckpt::plan_layer(model->model, checkpoint, layer);
    });
    auto result = std::make_unique<wd_layer>();
    result->arrays = ckpt::load_arrays(plan);
    result->block.emplace(model->model, plan.layer, result->arrays);
    for (const std::string& notice : plan.notices) result->notices += notice + '\n';
    return result;
  });
}

wd_status wd_matrix_load(const wd_model* model, const char* name, wd_layer** loaded) {
  return wd::make_handle(loaded, "loaded", [&] {
    const ckpt::Plan plan = wd::non_null(model, "model").plan([&](ckpt::Checkpoint& checkpoint) {
      return ckpt::plan_matrix(model->model, checkpoint, &wd::non_null(name, "name"));
    });
    auto result = std::make_unique<wd_layer>();
    result->arrays = ckpt::load_arrays(plan);
    return result;
  });
}

wd_status wd_matrix_load_stored(const wd_model* model, const char* name, int32_t* format, int32_t* group_size,
                                wd_layer** loaded) {
  return wd::make_handle(loaded, "loaded", [&] {
    const ckpt::Plan plan = wd::non_null(model, "model").plan([&](ckpt::Checkpoint& checkpoint) {
      return ckpt::plan_matrix(model->model, checkpoint, &wd::non_null(name, "name"));
    });
    const ckpt::StoredMatrix& matrix = plan.arrays.front().widened.front();
    wd::non_null(format, "format") = matrix.quantization.format;
    wd::non_null(group_size, "group_size") = matrix.quantization.group_size;
    auto result = std::make_unique<wd_layer>();
    result->arrays = ckpt::load_arrays(ckpt::plan_as_stored(matrix));
    return result;
  });
}

void wd_layer_free(wd_layer* layer) { delete layer; }

const wd_block* wd_layer_block(const wd_layer* layer) {
  return layer == nullptr || !layer->block ? nullptr : &layer->block->block();
}

const char* wd_layer_notices(const wd_layer* layer) { return layer == nullptr ? "" : layer->notices.c_str(); }

size_t wd_layer_buffer_count(const wd_layer* layer) { return layer == nullptr ? 0 : layer->arrays.size(); }

wd_status wd_layer_buffer(const wd_layer* layer, size_t index, wd_buffer* buffer) {
  return wd::guarded([&] {
    const size_t count = wd::non_null(layer, "layer").arrays.size();
    wd::require(index < count, "index is {}, but the layer has {} buffers", index, count);
    const ckpt::Array& array = layer->arrays[index];
    wd_buffer filled{.size = sizeof filled,
                     .name = array.name().c_str(),
                     .data = array.data(),
                     .bytes = array.bytes(),
                     .dtype = ckpt::public_dtype(array.dtype()),
                     .rank = static_cast<int32_t>(array.shape().size()),
                     .shape = {}};
    std::ranges::copy(array.shape(), filled.shape);
    wd::write_sized(buffer, filled, "buffer");
  });
}
