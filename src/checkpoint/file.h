// Files read by position, and files that appear whole or not at all. Errors name the file.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>

namespace wd::checkpoint {

class Descriptor {
 public:
  explicit Descriptor(int number) : number_(number) {}
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor();
  [[nodiscard]] int number() const { return number_; }

 private:
  int number_;
};

// Read, not mapped: the page cache then stays out of the process's memory, and a file that shrinks gives an error.
class InputFile {
 public:
  explicit InputFile(const std::filesystem::path& path);
  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] int64_t size() const { return size_; }
  void read(int64_t offset, int64_t bytes, void* to) const;

 private:
  std::string name_;
  Descriptor descriptor_;
  int64_t size_ = 0;
};

std::string read_file(const std::filesystem::path& path, int64_t largest_bytes);

// True for a broken link too, so that opening it reports the cause.
bool is_listed(const std::filesystem::path& path);

// Throws what write_atomically would, where that can be known beforehand.
void check_writable(const std::filesystem::path& path);
void write_atomically(const std::filesystem::path& path, std::span<const std::string_view> pieces);

}  // namespace wd::checkpoint
