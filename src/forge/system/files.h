#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <utility>

namespace wd::forge {

namespace fs = std::filesystem;

inline constexpr std::uint64_t kMaxTextBytes = std::uint64_t{64} << 20;

// A regular file's bytes. Throws, naming the file, if it is missing, unreadable or over the limit.
std::string read_file(const fs::path& path, std::uint64_t max_bytes = kMaxTextBytes);

// As read_file, as UTF-8 with no byte-order mark and with LF line ends.
std::string read_text(const fs::path& path);

// Creates the parent folders, and writes by rename: a reader sees the whole file or none of it.
void write_file(const fs::path& path, std::string_view content);

// 64 hex digits.
std::string sha256(std::string_view bytes);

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

// Owns a file descriptor.
class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int fd) : fd_(fd) {}
  Descriptor(Descriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Descriptor();
  [[nodiscard]] int get() const { return fd_; }

 private:
  int fd_ = -1;
};

}  // namespace wd::forge
