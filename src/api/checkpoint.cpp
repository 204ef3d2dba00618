#include <warpdecode/checkpoint.h>
#include <warpdecode/quantize.h>

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "api/status.h"
#include "base/error.h"
#include "checkpoint/family.h"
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
  std::map<int, ckpt::BoundBlock> blocks;

  mutable std::mutex mutex;
  mutable std::unique_ptr<ckpt::Checkpoint> checkpoint;
  mutable std::map<int, TensorNames> tensor_names;
};

struct wd_layer {
  std::vector<ckpt::Array> arrays;
  std::optional<ckpt::BoundBlock> block;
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

ckpt::Array dequantized(const ckpt::MatrixPlan& plan) {
  const std::vector<ckpt::Array> arrays = ckpt::load_arrays(plan);
  const wd_projection source = ckpt::bind_projection(arrays, "matrix", ckpt::host_address);
  ckpt::Array weights("weights", ckpt::Dtype::kBF16, {plan.rows, plan.columns});
  wd_context context{};
  context.size = sizeof context;
  const wd_matrices matrices{.size = sizeof matrices,
                             .num_experts = 1,
                             .rows = static_cast<int32_t>(plan.rows),
                             .columns = static_cast<int32_t>(plan.columns),
                             .format = plan.quantization.format,
                             .group_size = plan.quantization.group_size,
                             .is_down = 0};
  const wd_dense target{.size = sizeof target, .data = weights.data(), .expert_stride = 0, .row_stride = 0};
  if (wd_dequantize(&context, &matrices, &source, 0, 1, &target) != WD_OK) {
    fail(ErrorKind::kUnsupported, "{}: {}", plan.arrays.front().pieces.front().view.tensor->description(),
         wd_last_error());
  }
  return weights;
}

}  // namespace
}  // namespace wd

wd_status wd_model_open(const char* path, wd_model** model) {
  return wd::make_handle(model, "model", [&] {
    const std::filesystem::path given = &wd::non_null(path, "path");
    ckpt::Model described = ckpt::read_model(given);
    return std::make_unique<wd_model>(std::move(described), std::filesystem::absolute(ckpt::folder_of(given)));
  });
}

wd_status wd_model_from_config(const char* json, wd_model** model) {
  return wd::make_handle(model, "model", [&] {
    return std::make_unique<wd_model>(ckpt::parse_model(&wd::non_null(json, "json")), std::filesystem::path());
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
                               .reserved = 0};
    wd::write_sized(info, filled, "info");
  });
}

wd_status wd_model_block(const wd_model* model, int32_t layer, const wd_block** block) {
  return wd::guarded([&] {
    const int index = wd::non_null(model, "model").model.moe_layer(layer).index;
    wd::non_null(block, "block") = &model->blocks.at(index).block();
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

wd_status wd_layer_load(const wd_model* model, int32_t layer, wd_layer** loaded) {
  return wd::make_handle(loaded, "loaded", [&] {
    const ckpt::LayerPlan plan = wd::non_null(model, "model").plan([&](ckpt::Checkpoint& checkpoint) {
      return ckpt::plan_layer(model->model, checkpoint, layer);
    });
    auto result = std::make_unique<wd_layer>();
    result->arrays = ckpt::load_arrays(plan);
    result->block.emplace(model->model, plan.layer, result->arrays);
    return result;
  });
}

wd_status wd_matrix_load(const wd_model* model, const char* name, wd_layer** loaded) {
  return wd::make_handle(loaded, "loaded", [&] {
    const ckpt::MatrixPlan plan = wd::non_null(model, "model").plan([&](ckpt::Checkpoint& checkpoint) {
      return ckpt::plan_matrix(model->model, checkpoint, &wd::non_null(name, "name"));
    });
    auto result = std::make_unique<wd_layer>();
    result->arrays.push_back(wd::dequantized(plan));
    return result;
  });
}

void wd_layer_free(wd_layer* layer) { delete layer; }

const wd_block* wd_layer_block(const wd_layer* layer) {
  return layer == nullptr || !layer->block ? nullptr : &layer->block->block();
}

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
