// The C ABI for C++17 and later: structs that come sized, exceptions in place of status codes, and owned handles.
#pragma once

#include <warpdecode/checkpoint.h>
#include <warpdecode/quantize.h>
#include <warpdecode/warpdecode.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>

namespace warpdecode {

class Error : public std::runtime_error {
 public:
  Error(wd_status status, const char* message) : std::runtime_error(message), status_(status) {}
  [[nodiscard]] wd_status status() const { return status_; }

 private:
  wd_status status_;
};

inline void check(wd_status status) {
  if (status != WD_OK) throw Error(status, wd_last_error());
}

// Any wd_ struct, with its size set and every other field at its default.
template <class Struct>
constexpr Struct make() {
  Struct value{};
  value.size = sizeof value;
  return value;
}

inline wd_format format_named(const std::string& name) {
  int32_t format = 0;
  check(wd_format_from_name(name.c_str(), &format));
  return static_cast<wd_format>(format);
}

inline size_t workspace_bytes(const wd_block& block, int64_t tokens, int32_t top_k) {
  size_t bytes = 0;
  check(wd_workspace_bytes(&block, tokens, top_k, &bytes));
  return bytes;
}

inline size_t workspace_bytes(const wd_experts& experts, int64_t tokens, int32_t top_k) {
  auto block = make<wd_block>();
  block.experts = &experts;
  return workspace_bytes(block, tokens, top_k);
}

inline wd_plan plan(const wd_context& context, const wd_block& block, int64_t tokens, int32_t top_k) {
  auto found = make<wd_plan>();
  check(wd_plan_block(&context, &block, tokens, top_k, &found));
  return found;
}

inline void forward(const wd_context& context, const wd_experts& experts, const wd_batch& batch) {
  check(wd_experts_forward(&context, &experts, &batch));
}

inline void forward(const wd_context& context, const wd_block& block, const wd_batch& batch) {
  check(wd_block_forward(&context, &block, &batch));
}

inline void route(const wd_context& context, const wd_router& router, const wd_batch& batch) {
  check(wd_route(&context, &router, &batch));
}

inline wd_layout quantized_layout(const wd_matrices& matrices, wd_dtype scale_dtype = WD_DTYPE_DEFAULT) {
  auto layout = make<wd_layout>();
  check(wd_quantized_layout(&matrices, scale_dtype, &layout));
  return layout;
}

inline void quantize(const wd_context& context, const wd_matrices& matrices, const wd_dense& source,
                     const wd_projection& target) {
  check(wd_quantize(&context, &matrices, &source, &target));
}

inline void dequantize(const wd_context& context, const wd_matrices& matrices, const wd_projection& source,
                       int32_t first_expert, int32_t count, const wd_dense& target) {
  check(wd_dequantize(&context, &matrices, &source, first_expert, count, &target));
}

inline wd_packing measure_packing(const wd_context& context, const wd_matrices& matrices, const wd_dense& source) {
  auto packing = make<wd_packing>();
  check(wd_measure_packing(&context, &matrices, &source, &packing));
  return packing;
}

inline void pack(const wd_context& context, const wd_matrices& matrices, const wd_dense& source,
                 const wd_projection& target) {
  check(wd_pack(&context, &matrices, &source, &target));
}

// One layer's MoE block, in host memory.
class Layer {
 public:
  explicit Layer(wd_layer* owned) : layer_(owned, wd_layer_free) {}
  [[nodiscard]] const wd_block& block() const { return *wd_layer_block(layer_.get()); }
  [[nodiscard]] const wd_layer* get() const { return layer_.get(); }

 private:
  std::unique_ptr<wd_layer, void (*)(wd_layer*)> layer_;
};

// A Hugging Face checkpoint's folder, or a config file.
class Model {
 public:
  explicit Model(const std::string& path) {
    wd_model* model = nullptr;
    check(wd_model_open(path.c_str(), &model));
    model_.reset(model);
  }
  [[nodiscard]] wd_model_info info() const {
    auto described = make<wd_model_info>();
    check(wd_model_describe(model_.get(), &described));
    return described;
  }
  [[nodiscard]] Layer load(int32_t layer) const {
    wd_layer* loaded = nullptr;
    check(wd_layer_load(model_.get(), layer, &loaded));
    return Layer(loaded);
  }
  [[nodiscard]] const wd_model* get() const { return model_.get(); }

 private:
  std::unique_ptr<wd_model, void (*)(wd_model*)> model_{nullptr, wd_model_free};
};

}  // namespace warpdecode
