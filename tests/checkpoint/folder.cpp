#include "folder.h"

#include <cstdlib>
#include <cstring>

#include "base/error.h"

namespace wd::checkpoint {
namespace {

const std::string kBlock = "model.layers.0.mlp.";

std::filesystem::path new_folder() {
  std::string name = (std::filesystem::temp_directory_path() / "warpdecode-XXXXXX").string();
  require(::mkdtemp(name.data()) != nullptr, "cannot make {}", name);
  return name;
}

}  // namespace

Folder::Folder(const std::string& model_type, int experts, int hidden, int intermediate, const std::string& more)
    : path_(new_folder()), experts_(experts), hidden_(hidden), intermediate_(intermediate) {
  const std::string config = fmt::format(
      R"({{"model_type":"{0}","num_experts":{1},"hidden_size":{2},"moe_intermediate_size":{3},"intermediate_size":{3},
           "num_experts_per_tok":1,"num_hidden_layers":1,"first_k_dense_replace":0,"n_shared_experts":0{4}{5}}})",
      model_type, experts, hidden, intermediate, more.empty() ? "" : ",", more);
  write_atomically(path_ / "config.json", std::vector<std::string_view>{config});
  put("gate.weight", Dtype::kBF16, {experts, hidden});
}

Folder::~Folder() {
  std::error_code error;
  std::filesystem::remove_all(path_, error);
}

void Folder::put(const std::string& name, Dtype dtype, const Shape& shape,
                 const std::function<uint32_t(int64_t)>& bits) {
  put(name, dtype, shape);
  uint8_t* data = tensors_.at(kBlock + name).bytes.data();
  const int bytes = bytes_of(dtype);
  for (int64_t index = 0, count = count_of(shape); index < count; ++index) {
    const uint32_t value = bits(index);
    std::memcpy(data + index * bytes, &value, bytes);
  }
}

void Folder::put(const std::string& name, Dtype dtype, const Shape& shape, uint32_t bits) {
  if (bits != 0) {
    put(name, dtype, shape, [bits](int64_t) { return bits; });
  } else {
    tensors_[kBlock + name] = {dtype, shape, std::vector<uint8_t>(count_of(shape) * bytes_of(dtype))};
  }
}

void Folder::remove(const std::string& name) { require(tensors_.erase(kBlock + name) == 1, "there is no {}", name); }

void Folder::put_experts(const std::function<void(const std::string&, int64_t, int64_t)>& put_matrix) const {
  for (int expert = 0; expert < experts_; ++expert) {
    const std::string start = fmt::format("experts.{}.", expert);
    put_matrix(start + "gate_proj", intermediate_, hidden_);
    put_matrix(start + "up_proj", intermediate_, hidden_);
    put_matrix(start + "down_proj", hidden_, intermediate_);
  }
}

ModelHandle Folder::open() const {
  std::vector<OutputTensor> tensors;
  for (const auto& [name, stored] : tensors_)
    tensors.push_back({name, stored.dtype, stored.shape, stored.bytes.data()});
  write_safetensors(path_ / "model.safetensors", tensors);
  wd_model* model = nullptr;
  succeed(wd_model_open(path_.c_str(), &model));
  return {model, wd_model_free};
}

LayerHandle Folder::load() const {
  wd_layer* layer = nullptr;
  succeed(wd_layer_load(open().get(), 0, &layer));
  return {layer, wd_layer_free};
}

void succeed(wd_status status) { require(status == WD_OK, "{}", wd_last_error()); }

wd_buffer buffer_of(const LayerHandle& layer, const std::string& name) {
  wd_buffer buffer{};
  buffer.size = sizeof buffer;
  for (size_t index = 0; index < wd_layer_buffer_count(layer.get()); ++index) {
    succeed(wd_layer_buffer(layer.get(), index, &buffer));
    if (name == buffer.name) return buffer;
  }
  fail(ErrorKind::kInvalidArgument, "there is no buffer {}", name);
}

}  // namespace wd::checkpoint
