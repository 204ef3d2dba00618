#include "checkpoint/hub_cache.h"

#include <array>
#include <cstdlib>
#include <iterator>
#include <string>
#include <utility>

#include "base/error.h"
#include "checkpoint/file.h"

namespace wd::checkpoint {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kMostRefBytes = 256;

// In huggingface_hub's order.
fs::path cache_folder() {
  constexpr std::array<std::pair<const char*, const char*>, 5> kPlaces = {{{"HF_HUB_CACHE", ""},
                                                                           {"HUGGINGFACE_HUB_CACHE", ""},
                                                                           {"HF_HOME", "hub"},
                                                                           {"XDG_CACHE_HOME", "huggingface/hub"},
                                                                           {"HOME", ".cache/huggingface/hub"}}};
  for (const auto& [variable, below] : kPlaces) {
    const char* value = std::getenv(variable);
    if (value != nullptr && *value != '\0') return fs::path(value) / below;
  }
  return {};
}

}  // namespace

fs::path locate(const fs::path& path) {
  const bool is_name = path.is_relative() && std::distance(path.begin(), path.end()) == 2 && path.has_filename();
  if (!is_name || is_listed(path)) return path;
  const fs::path model =
      cache_folder() / fmt::format("models--{}--{}", path.parent_path().string(), path.filename().string());
  if (is_listed(model / "refs/main")) {
    const std::string commit = read_file(model / "refs/main", kMostRefBytes);
    return model / "snapshots" / commit.substr(0, commit.find_first_of("\r\n"));
  }
  if (is_listed(path.parent_path())) return path;
  fail(ErrorKind::kBadFile, "{0}: No such file or directory, and no such model in {1}; 'hf download {0}' fetches one",
       path.string(), cache_folder().string());
}

}  // namespace wd::checkpoint
