#include "checkpoint/file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <random>
#include <system_error>

#include "base/error.h"

namespace wd::checkpoint {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void fail_with_errno(const std::string& name, const char* action) {
  fail(ErrorKind::kBadFile, "{}: cannot {}: {}", name, action, std::generic_category().message(errno));
}

class Descriptor {
 public:
  explicit Descriptor(int number) : number_(number) {}
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() {
    if (number_ >= 0) ::close(number_);
  }
  [[nodiscard]] int number() const { return number_; }

 private:
  int number_;
};

// Without O_NONBLOCK, opening a pipe would wait for a writer.
constexpr int kReadFlags = O_RDONLY | O_CLOEXEC | O_NONBLOCK;

struct stat status_of(const Descriptor& file, const std::string& name) {
  struct stat status = {};
  if (file.number() < 0 || ::fstat(file.number(), &status) != 0) fail_with_errno(name, "open");
  return status;
}

std::pair<int64_t, int64_t> modified_at(const struct stat& status) {
  return {status.st_mtim.tv_sec, status.st_mtim.tv_nsec};
}

// A link is written through, not replaced.
fs::path resolved(const fs::path& path) {
  std::error_code error;
  const fs::path target = fs::weakly_canonical(fs::absolute(path, error), error);
  return error ? path : target;
}

void write_all(const Descriptor& file, std::string_view bytes, const std::string& name) {
  while (!bytes.empty()) {
    const ssize_t written = ::write(file.number(), bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) fail_with_errno(name, "write");
    if (written > 0) bytes.remove_prefix(static_cast<size_t>(written));
  }
}

}  // namespace

InputFile::InputFile(const fs::path& path) : name_(path.string()) {
  const struct stat status = status_of(Descriptor(::open(name_.c_str(), kReadFlags)), name_);
  if (S_ISDIR(status.st_mode)) fail(ErrorKind::kBadFile, "{}: is a folder, not a file", name_);
  if (!S_ISREG(status.st_mode)) fail(ErrorKind::kBadFile, "{}: is not a regular file", name_);
  size_ = status.st_size;
  modified_ = modified_at(status);
}

void InputFile::read(int64_t offset, int64_t bytes, void* to) const {
  const Descriptor file(::open(name_.c_str(), kReadFlags));
  const struct stat status = status_of(file, name_);
  if (status.st_size != size_ || modified_at(status) != modified_) {
    fail(ErrorKind::kBadFile, "{}: has changed since its header was read", name_);
  }
  for (int64_t done = 0; done < bytes;) {
    const ssize_t count =
        ::pread(file.number(), static_cast<char*>(to) + done, static_cast<size_t>(bytes - done), offset + done);
    if (count < 0 && errno != EINTR) fail_with_errno(name_, "read");
    if (count == 0) fail(ErrorKind::kBadFile, "{}: ends at byte {}, too early", name_, offset + done);
    if (count > 0) done += count;
  }
}

std::string read_file(const fs::path& path, int64_t largest_bytes) {
  const InputFile file(path);
  if (file.size() > largest_bytes) {
    fail(ErrorKind::kBadFile, "{}: has {} bytes; the limit is {}", file.name(), file.size(), largest_bytes);
  }
  std::string text(static_cast<size_t>(file.size()), '\0');
  file.read(0, file.size(), text.data());
  return text;
}

bool is_listed(const fs::path& path) {
  std::error_code error;
  return fs::exists(fs::symlink_status(path, error));
}

void check_writable(const fs::path& path) {
  require(!path.empty(), "the output path is empty");
  const fs::path target = resolved(path);
  std::error_code error;
  if (fs::exists(target, error)) {
    if (!fs::is_regular_file(target, error)) fail(ErrorKind::kBadFile, "{}: is not a regular file", path.string());
    if (::access(target.c_str(), W_OK) != 0) fail_with_errno(path.string(), "write");
  }
  if (::access((target.parent_path() / ".").c_str(), W_OK) != 0) fail_with_errno(path.string(), "write");
}

void write_atomically(const fs::path& path, std::span<const std::string_view> pieces) {
  check_writable(path);
  const fs::path target = resolved(path);
  const fs::path draft = target.parent_path() / fmt::format(".warpdecode-{:08x}.tmp", std::random_device{}());
  const Descriptor file(::open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
  if (file.number() < 0) fail_with_errno(path.string(), "write");
  try {
    struct stat replaced = {};
    if (::stat(target.c_str(), &replaced) == 0) ::fchmod(file.number(), replaced.st_mode & 0777U);
    for (const std::string_view piece : pieces) write_all(file, piece, path.string());
    if (::fsync(file.number()) != 0 || ::rename(draft.c_str(), target.c_str()) != 0) {
      fail_with_errno(path.string(), "write");
    }
  } catch (...) {
    ::unlink(draft.c_str());
    throw;
  }
}

}  // namespace wd::checkpoint
