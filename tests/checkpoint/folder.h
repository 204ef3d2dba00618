// A checkpoint of one layer, written by a test and loaded through the C ABI.
#pragma once

#include <warpdecode/checkpoint.h>

#include <cstdint>
#include <cstring>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "checkpoint/safetensors.h"

namespace wd::checkpoint {

using ModelHandle = std::unique_ptr<wd_model, decltype(&wd_model_free)>;
using LayerHandle = std::unique_ptr<wd_layer, decltype(&wd_layer_free)>;

class Folder {
 public:
  // `more` adds to the config. The router's weights start as zeros.
  Folder(const std::string& model_type, int experts, int hidden, int intermediate, const std::string& more = "");
  Folder(const Folder&) = delete;
  Folder& operator=(const Folder&) = delete;
  ~Folder();

  // Names follow "model.layers.0.mlp.". `bits` gives each element's bit pattern from its index.
  void put(const std::string& name, Dtype dtype, const Shape& shape, const std::function<uint32_t(int64_t)>& bits);
  void put(const std::string& name, Dtype dtype, const Shape& shape, uint32_t bits = 0);
  void remove(const std::string& name);

  // Calls `put_matrix(name, N, K)` for "experts.0.gate_proj" and the rest.
  void put_experts(const std::function<void(const std::string&, int64_t, int64_t)>& put_matrix) const;

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

  // These throw an Error with the library's message.
  [[nodiscard]] ModelHandle open() const;
  [[nodiscard]] LayerHandle load() const;

 private:
  struct Stored {
    Dtype dtype;
    Shape shape;
    std::vector<uint8_t> bytes;
  };

  std::filesystem::path path_;
  int experts_;
  int hidden_;
  int intermediate_;
  std::map<std::string, Stored> tensors_;
};

void succeed(wd_status status);
wd_buffer buffer_of(const LayerHandle& layer, const std::string& name);

template <class T>
std::vector<T> values_of(const LayerHandle& layer, const std::string& name) {
  const wd_buffer buffer = buffer_of(layer, name);
  std::vector<T> values(buffer.bytes / sizeof(T));
  std::memcpy(values.data(), buffer.data, buffer.bytes);
  return values;
}

}  // namespace wd::checkpoint
