#include "forge/campaign/report/publish.h"

#include <set>

#include "base/error.h"
#include "forge/campaign/threads.h"
#include "forge/system/text.h"

namespace wd::forge {
namespace {

constexpr const char* kListFile = ".report-files";
constexpr std::size_t kDigestBytes = 64;

// A digest and a path, joined. Each ends in a NUL in the list, since a path may hold anything else.
using Entries = std::set<std::string>;

std::string entry_for(const fs::path& folder, const fs::path& path) {
  return fs::is_regular_file(fs::symlink_status(folder / path)) ? sha256_of_file(folder / path) + path.string() : "";
}

Entries written_before(const fs::path& folder, const Files& files,
                       const std::function<bool(const fs::path&)>& is_ours) {
  Entries entries;
  if (fs::exists(folder / kListFile)) {
    for (const std::string& entry : split(read_file(folder / kListFile), '\0')) entries.insert(entry);
  } else {
    std::set<fs::path> paths;
    for (const auto& file : files) paths.insert(file.first);
    std::error_code no_best;
    for (const auto& file : fs::recursive_directory_iterator(folder / "best", no_best))
      paths.insert(file.path().lexically_relative(folder));
    for (const fs::path& path : paths) {
      if (fs::is_regular_file(folder / path) && is_ours(path)) entries.insert(entry_for(folder, path));
    }
  }
  std::erase_if(entries, [](const std::string& entry) {
    return entry.size() <= kDigestBytes || !stays_inside(entry.substr(kDigestBytes));
  });
  return entries;
}

void save(const fs::path& folder, const Entries& entries) {
  write_file(folder / kListFile, join({entries.begin(), entries.end()}, std::string(1, '\0')));
}

Descriptor await_lock(const fs::path& file) {
  while (true) {
    if (std::optional<Descriptor> lock = try_lock(file)) return std::move(*lock);
    sleep_for(0.05, {});
  }
}

// With the folders that this leaves empty.
void remove_file(const fs::path& folder, fs::path path) {
  std::error_code not_empty;
  while (!path.empty() && !fs::is_symlink(folder / path) && fs::remove(folder / path, not_empty))
    path = path.parent_path();
}

}  // namespace

void publish(const fs::path& folder, const Files& files, const std::function<bool(const fs::path&)>& is_ours) {
  const Descriptor lock = await_lock(folder / "report.lock");
  const Entries before = written_before(folder, files, is_ours);
  Entries after;
  const TempDir aside(folder);
  for (const auto& [path, content] : files) {
    const std::string entry = *after.insert(sha256(content) + path.string()).first;
    const std::string present = entry_for(folder, path);
    require(!fs::exists(fs::symlink_status(folder / path)) || present == entry || before.contains(present),
            "{}: the report would overwrite it, and did not write it; move it, then run `warpforge report`",
            (folder / path).string());
    write_file(aside.path() / path, content);
  }
  // Both lists count until the last file is in place, in case this process is killed.
  Entries both = after;
  both.insert(before.begin(), before.end());
  save(folder, both);
  for (const std::string& entry : before) {
    const fs::path path = entry.substr(kDigestBytes);
    if (files.contains(path) || entry_for(folder, path) != entry) continue;
    *path.begin() == "best" ? remove_file(folder, path) : static_cast<void>(after.insert(entry));
  }
  for (const auto& file : files) {
    fs::create_directories((folder / file.first).parent_path());
    fs::rename(aside.path() / file.first, folder / file.first);
  }
  save(folder, after);
}

}  // namespace wd::forge
