// Files read by position, and files that appear whole or not at all. Errors name the file.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>
#include <utility>

namespace wd::checkpoint {

// Read, not mapped: the page cache then stays out of the process's memory, and a file that shrinks gives an error.
// It is open only during a read, since a layer may lie in more shards than a process has descriptors.
class InputFile {
 public:
  explicit InputFile(const std::filesystem::path& path);
  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] int64_t size() const { return size_; }
  void read(int64_t offset, int64_t bytes, void* to) const;

 private:
  std::string name_;
  int64_t size_ = 0;
  std::pair<int64_t, int64_t> modified_;  // seconds and nanoseconds
};

std::string read_file(const std::filesystem::path& path, int64_t largest_bytes);

// True for a broken link too, so that opening it reports the cause.
bool is_listed(const std::filesystem::path& path);

// Throws what write_atomically would, where that can be known beforehand.
void check_writable(const std::filesystem::path& path);
void write_atomically(const std::filesystem::path& path, std::span<const std::string_view> pieces);

}  // namespace wd::checkpoint
