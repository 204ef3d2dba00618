// The tensors of a checkpoint's folder, in one file or in shards.
#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/safetensors.h"

namespace wd::checkpoint {

// A shard is opened when one of its tensors is first asked for, so a partial download serves the layers that it holds.
// Not for use from several threads, though the tensors that it returns are.
class Checkpoint {
 public:
  explicit Checkpoint(std::filesystem::path folder);

  // These files, by their absolute paths, and no others. A later one's tensor replaces an earlier one's, as in
  // transformers.
  explicit Checkpoint(std::span<const std::filesystem::path> files);

  [[nodiscard]] const std::filesystem::path& folder() const { return folder_; }
  [[nodiscard]] bool empty() const { return shard_of_.empty(); }
  [[nodiscard]] bool has_any(std::string_view prefix) const;
  [[nodiscard]] std::vector<std::string_view> names_under(std::string_view prefix) const;
  [[nodiscard]] bool has_files_for(std::string_view prefix) const;
  [[nodiscard]] bool uses_file(const std::filesystem::path& path) const;

  const Tensor* find(std::string_view name);

 private:
  using Shards = std::map<std::string, std::unique_ptr<SafetensorsFile>>;

  void add_index(const std::filesystem::path& path);
  void add_file(const std::string& file_name);

  std::filesystem::path folder_;
  Shards shards_;
  std::map<std::string, Shards::value_type*, std::less<>> shard_of_;
};

}  // namespace wd::checkpoint
