#include "forge/runner/landlock.h"

#include <fcntl.h>
#include <linux/capability.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include <array>
#include <cerrno>
#include <cstdint>
#include <string_view>
#include <system_error>

#include "forge/system/descriptor.h"

namespace wd::forge {
namespace {

// The kernel's interface. A system's headers are often older than its kernel, and would lack the newer rights.
struct Ruleset {
  std::uint64_t files;
  std::uint64_t network;
  std::uint64_t scopes;
};
struct [[gnu::packed]] PathRule {
  std::uint64_t rights;
  std::int32_t fd;
};
constexpr std::uint64_t kExecute = 1U << 0;
constexpr std::uint64_t kWriteFile = 1U << 1;
constexpr std::uint64_t kReadFile = 1U << 2;
constexpr std::uint64_t kReadFolder = 1U << 3;
constexpr std::uint64_t kTruncate = 1U << 14;
constexpr std::uint64_t kEveryRight = 2 * kTruncate - 1;
constexpr std::uint64_t kSocketAndSignalScopes = 3;
constexpr int kVersionWithTruncate = 3;
constexpr int kVersionWithScopes = 6;

void check(bool succeeded) {
  if (!succeeded) throw std::system_error(errno, std::generic_category(), "Landlock");
}

void allow(int ruleset, const char* path, std::uint64_t rights) {
  constexpr int kPathBeneath = 1;
  const Descriptor place(open(path, O_PATH | O_CLOEXEC));
  struct stat status = {};
  if (fstat(place.get(), &status) != 0) return;
  if (!S_ISDIR(status.st_mode)) rights &= kExecute | kWriteFile | kReadFile | kTruncate;
  const PathRule rule = {rights, place.get()};
  check(syscall(SYS_landlock_add_rule, ruleset, kPathBeneath, &rule, 0) == 0);
}

}  // namespace

void enter_landlock(std::span<char* const> rules) {
  constexpr int kAskVersion = 1;
  const auto version = syscall(SYS_landlock_create_ruleset, nullptr, 0, kAskVersion);
  check(version > 0);
  if (version < kVersionWithTruncate) throw std::runtime_error("this kernel's Landlock cannot stop truncation");
  const Ruleset handled = {kEveryRight, 0, version >= kVersionWithScopes ? kSocketAndSignalScopes : 0};
  const Descriptor ruleset(static_cast<int>(syscall(SYS_landlock_create_ruleset, &handled, sizeof handled, 0)));
  check(ruleset.get() >= 0);
  for (std::size_t i = 0; i + 1 < rules.size(); i += 2) {
    allow(ruleset.get(), rules[i + 1],
          rules[i] == std::string_view("write") ? kEveryRight : kExecute | kReadFile | kReadFolder);
  }
  // Root's capabilities reach past any rule about files.
  __user_cap_header_struct self = {_LINUX_CAPABILITY_VERSION_3, 0};
  std::array<__user_cap_data_struct, 2> none{};
  check(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 && syscall(SYS_capset, &self, none.data()) == 0 &&
        syscall(SYS_landlock_restrict_self, ruleset.get(), 0) == 0);
}

}  // namespace wd::forge
