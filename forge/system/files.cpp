#include "forge/system/files.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <system_error>

#include "base/error.h"
#include "base/unicode.h"
#include "forge/system/text.h"

namespace wd::forge {
namespace {

[[noreturn]] void fail_with_errno(const fs::path& path) {
  fail(ErrorKind::kBadFile, "{}: {}", path.string(), std::generic_category().message(errno));
}

// A candidate may have taken away the permissions that removal needs.
void restore_permissions(const fs::path& folder) {
  std::error_code ignored;
  fs::permissions(folder, fs::perms::owner_all, ignored);
  for (fs::recursive_directory_iterator entry(folder, ignored), end; entry != end; entry.increment(ignored)) {
    if (fs::is_directory(entry->symlink_status(ignored))) fs::permissions(*entry, fs::perms::owner_all, ignored);
  }
}

}  // namespace

std::string read_file(const fs::path& path, std::uint64_t max_bytes) {
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat status = {};
  if (file.get() < 0 || fstat(file.get(), &status) != 0) fail_with_errno(path);
  if (!S_ISREG(status.st_mode)) fail(ErrorKind::kBadFile, "{}: not a regular file", path.string());
  if (static_cast<std::uint64_t>(status.st_size) > max_bytes) {
    fail(ErrorKind::kBadFile, "{}: {} bytes is over the limit of {}", path.string(), status.st_size, max_bytes);
  }
  // Files under /proc report no size, so read to the end.
  constexpr std::size_t kChunk = 16384;
  std::string content;
  content.reserve(status.st_size + kChunk);
  while (content.size() <= max_bytes) {
    const std::size_t size = content.size();
    content.resize(size + kChunk);
    const ssize_t count = read(file.get(), &content[size], kChunk);
    if (count < 0) fail_with_errno(path);
    content.resize(size + count);
    if (count == 0) break;
  }
  return content;
}

std::string read_text(const fs::path& path) {
  std::string text = to_utf8(read_file(path), path.string());
  std::size_t kept = 0;
  for (std::size_t i = 0; i < text.size(); ++i) {
    if (text[i] == '\r' && text[i + 1] == '\n') continue;
    text[kept++] = text[i] == '\r' ? '\n' : text[i];
  }
  text.resize(kept);
  return text;
}

void write_file(const fs::path& path, std::string_view content) {
  if (path.has_parent_path()) fs::create_directories(path.parent_path());
  const fs::path partial = fmt::format("{}.{}.partial", path.string(), gettid());
  const Descriptor file(open(partial.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666));
  if (file.get() < 0) fail_with_errno(path);
  while (!content.empty()) {
    const ssize_t count = write(file.get(), content.data(), content.size());
    if (count < 0) break;
    content.remove_prefix(count);
  }
  if (content.empty() && rename(partial.c_str(), path.c_str()) == 0) return;
  const int cause = errno;
  unlink(partial.c_str());
  errno = cause;
  fail_with_errno(path);
}

bool stays_inside(const fs::path& path) {
  return !path.empty() && path.is_relative() && path.native().find('\0') == std::string::npos &&
         std::find(path.begin(), path.end(), "..") == path.end();
}

void blame_full_disk(const fs::path& folder, std::string_view words) {
  // The words alone could be a candidate's own. A program that gave up has freed what it wrote, up to a file's limit.
  const std::uintmax_t needed = contains(words, "No space left") ? std::uintmax_t{1} << 30 : std::uintmax_t{1} << 20;
  if (fs::space(folder).available >= needed && !contains(words, "Disk quota exceeded")) return;
  fail(ErrorKind::kDevice, "{}: the disk is full; free some space, or set TMPDIR", folder.parent_path().string());
}

TempDir::TempDir(const fs::path& parent) {
  fs::create_directories(parent);
  std::string pattern = fs::canonical(parent) / "warpforge-XXXXXX";
  if (mkdtemp(pattern.data()) == nullptr) fail_with_errno(parent);
  path_ = pattern;
}

TempDir::~TempDir() {
  std::error_code error;
  fs::remove_all(path_, error);
  if (!error) return;
  restore_permissions(path_);
  fs::remove_all(path_, error);
}

}  // namespace wd::forge
