#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

#include "forge/system/descriptor.h"

namespace wd::forge {

namespace fs = std::filesystem;

inline constexpr std::uint64_t kMaxTextBytes = std::uint64_t{64} << 20;

// A regular file's bytes. Throws, naming the file, if it is missing, unreadable or over the limit.
std::string read_file(const fs::path& path, std::uint64_t max_bytes = kMaxTextBytes);

// As read_file, as UTF-8 with no byte-order mark and with LF line ends.
std::string read_text(const fs::path& path);

// Creates the parent folders, and writes by rename: a reader sees the whole file or none of it.
void write_file(const fs::path& path, std::string_view content);

// Whether this is a relative path with no "..", which cannot lead out of a folder that holds no links.
bool stays_inside(const fs::path& path);

// 64 hex digits.
std::string sha256(std::string_view bytes);
std::string sha256_of_file(const fs::path& path);

// For a program that failed in this folder, saying `words`. Throws if the cause was a full disk.
void blame_full_disk(const fs::path& folder, std::string_view words);

// A fresh folder that only this user can read, removed with its contents.
class TempDir {
 public:
  explicit TempDir(const fs::path& parent = fs::temp_directory_path());
  TempDir(const TempDir&) = delete;
  TempDir& operator=(const TempDir&) = delete;
  ~TempDir();
  [[nodiscard]] const fs::path& path() const { return path_; }

 private:
  fs::path path_;
};

}  // namespace wd::forge
