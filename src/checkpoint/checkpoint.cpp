#include "checkpoint/checkpoint.h"

#include <algorithm>
#include <set>
#include <utility>

#include "base/error.h"
#include "checkpoint/text.h"

namespace wd::checkpoint {
namespace {

namespace fs = std::filesystem;

constexpr const char* kSingleFile = "model.safetensors";
constexpr const char* kIndexFile = "model.safetensors.index.json";

bool stays_inside(const std::string& shard) {
  const fs::path path(shard);
  return !path.empty() && path.is_relative() && shard.find('\0') == std::string::npos &&
         std::find(path.begin(), path.end(), "..") == path.end();
}

// Names that begin with a dot are drafts, or the resource forks that macOS leaves.
std::set<std::string> loose_files(const fs::path& folder) {
  std::set<std::string> names;
  std::error_code error;
  for (const auto& entry : fs::directory_iterator(folder, error)) {
    const std::string name = entry.path().filename().string();
    if (name.ends_with(".safetensors") && !name.starts_with('.')) names.insert(name);
  }
  return names;
}

}  // namespace

Checkpoint::Checkpoint(fs::path folder) : folder_(std::move(folder)) {
  if (is_listed(folder_ / kSingleFile)) {
    add_file(kSingleFile);
  } else if (is_listed(folder_ / kIndexFile)) {
    add_index(folder_ / kIndexFile);
  } else {
    for (const std::string& name : loose_files(folder_)) add_file(name);
  }
}

Checkpoint::Checkpoint(std::span<const fs::path> files) : folder_(files.front().parent_path()) {
  for (const fs::path& path : files) {
    auto& shard = *shards_.emplace(path.string(), std::make_unique<SafetensorsFile>(path)).first;
    for (const auto& [name, tensor] : shard.second->tensors()) shard_of_[name] = &shard;
  }
}

void Checkpoint::add_index(const fs::path& path) {
  const std::string file = path.string();
  parse_index(read_file(path, kMaxHeaderBytes), file, [&](const std::string& name, const std::string& shard) {
    const auto [entry, is_new] = shards_.try_emplace(shard);
    if (is_new && !stays_inside(shard)) {
      fail(ErrorKind::kBadFile, "{}: shard '{}' is not inside the checkpoint's folder", file, excerpt(shard));
    }
    shard_of_[name] = &*entry;
  });
  if (empty()) fail(ErrorKind::kBadFile, "{}: weight_map is missing or empty", file);
}

void Checkpoint::add_file(const std::string& file_name) {
  auto& shard = *shards_.emplace(file_name, std::make_unique<SafetensorsFile>(folder_ / file_name)).first;
  for (const auto& [name, tensor] : shard.second->tensors()) {
    const auto [entry, is_new] = shard_of_.emplace(name, &shard);
    // Only a layer's tensors matter: inputs and outputs may be kept in the same folder.
    if (is_new || name.find("layers.") == std::string::npos) continue;
    fail(ErrorKind::kBadFile, "{}: tensor {} is in both {} and {}, and there is no {}", folder_.string(), excerpt(name),
         entry->second->first, file_name, kIndexFile);
  }
}

bool Checkpoint::has_any(std::string_view prefix) const {
  const auto first = shard_of_.lower_bound(prefix);
  return first != shard_of_.end() && first->first.starts_with(prefix);
}

std::vector<std::string_view> Checkpoint::names_under(std::string_view prefix) const {
  std::vector<std::string_view> names;
  for (auto at = shard_of_.lower_bound(prefix); at != shard_of_.end() && at->first.starts_with(prefix); ++at) {
    names.emplace_back(at->first);
  }
  return names;
}

bool Checkpoint::has_files_for(std::string_view prefix) const {
  std::set<std::string> needed;
  for (const std::string_view name : names_under(prefix)) needed.insert(shard_of_.find(name)->second->first);
  return !needed.empty() &&
         std::ranges::all_of(needed, [&](const std::string& shard) { return is_listed(folder_ / shard); });
}

bool Checkpoint::uses_file(const fs::path& path) const {
  std::error_code error;
  return std::ranges::any_of(shards_,
                             [&](const auto& shard) { return fs::equivalent(folder_ / shard.first, path, error); });
}

const Tensor* Checkpoint::find(std::string_view name) {
  const auto found = shard_of_.find(name);
  if (found == shard_of_.end()) return nullptr;
  auto& [file_name, file] = *found->second;
  if (!file) file = std::make_unique<SafetensorsFile>(folder_ / file_name);
  return &file->get(name);
}

}  // namespace wd::checkpoint
