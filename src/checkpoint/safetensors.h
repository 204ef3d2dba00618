// The safetensors format: the length of a JSON header in 8 bytes, the header, then the tensors' bytes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/file.h"

namespace wd::checkpoint {

constexpr int64_t kMaxHeaderBytes = 100'000'000;  // the format's own limit; also that of the shard index
constexpr size_t kMaxRank = 8;

enum class Dtype : uint8_t { kBF16, kF16, kF32, kE4M3, kE5M2, kE8M0, kU8, kI8, kI32, kI64, kOther };

using Shape = std::vector<int64_t>;

int bytes_of(Dtype dtype);
const char* name_of(Dtype dtype);
bool is_float(Dtype dtype);  // BF16, F16 or F32
int64_t count_of(const Shape& shape);
std::string to_text(const Shape& shape);  // "[4, 256]"

struct Tensor {
  std::string name;
  Dtype dtype = Dtype::kOther;
  std::string dtype_name;
  Shape shape;
  int64_t offset = 0;  // in the file
  int64_t bytes = 0;
  const InputFile* file = nullptr;

  // "FILE: tensor NAME is BF16 [4, 256]", to begin a message with.
  [[nodiscard]] std::string description() const;
};

using Tensors = std::map<std::string, Tensor, std::less<>>;

// Every tensor returned lies inside the file, apart from the others, and has the bytes that its type and shape need.
Tensors parse_header(std::string_view header, int64_t file_bytes, const std::string& file);

// Calls `visit` with each tensor's name and shard in a model.safetensors.index.json.
void parse_index(std::string text, const std::string& file,
                 const std::function<void(const std::string& name, const std::string& shard)>& visit);

class SafetensorsFile {
 public:
  explicit SafetensorsFile(const std::filesystem::path& path);
  [[nodiscard]] const std::string& name() const { return file_.name(); }
  [[nodiscard]] const Tensors& tensors() const { return tensors_; }
  [[nodiscard]] const Tensor* find(std::string_view tensor_name) const;
  [[nodiscard]] const Tensor& get(std::string_view tensor_name) const;

 private:
  InputFile file_;
  Tensors tensors_;
};

struct OutputTensor {
  std::string name;
  Dtype dtype;
  Shape shape;
  const void* data;
};

void write_safetensors(const std::filesystem::path& path, std::vector<OutputTensor> tensors);

}  // namespace wd::checkpoint
