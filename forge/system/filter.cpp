#include "forge/system/filter.h"

#include <seccomp.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include <cerrno>
#include <memory>

#include "base/error.h"
#include "forge/system/files.h"

namespace wd::forge {

std::string filter_program(Filter filter) {
  if (filter == Filter::kNone) return "";
  const std::unique_ptr<void, void (*)(scmp_filter_ctx)> rules(seccomp_init(SCMP_ACT_ALLOW), seccomp_release);
  bool built = rules != nullptr;
  const auto answer = [&](int error, std::initializer_list<int> calls) {
    for (const int call : calls) built = built && seccomp_rule_add(rules.get(), SCMP_ACT_ERRNO(error), call, 0) == 0;
  };
  // An error of 0 reports success and does nothing: build tools make these calls, and stop if they fail.
  answer(0, {SCMP_SYS(setsid), SCMP_SYS(setpgid)});
  answer(EPERM, {SCMP_SYS(ptrace), SCMP_SYS(process_vm_readv), SCMP_SYS(process_vm_writev), SCMP_SYS(pidfd_getfd),
                 SCMP_SYS(io_uring_setup), SCMP_SYS(io_setup), SCMP_SYS(userfaultfd), SCMP_SYS(keyctl)});
  answer(ENOENT, {SCMP_SYS(connect)});
  // The CUDA driver needs local sockets, and bubblewrap netlink.
  for (scmp_datum_t family = AF_UNIX + 1; family <= AF_NETLINK; ++family) {
    const scmp_arg_cmp test = {0, family == AF_NETLINK ? SCMP_CMP_GT : SCMP_CMP_EQ, family, 0};
    built = built && seccomp_rule_add_array(rules.get(), SCMP_ACT_ERRNO(EPERM), SCMP_SYS(socket), 1, &test) == 0;
  }
  if (filter == Filter::kAndMetadata) {
    constexpr int kFchmodat2 = 452;  // newer than libseccomp 2.5's names, with one number on every architecture
    constexpr int kSetxattrat = 463;
    constexpr int kRemovexattrat = 466;
    answer(0, {SCMP_SYS(chmod), SCMP_SYS(fchmod), SCMP_SYS(fchmodat), kFchmodat2, SCMP_SYS(chown), SCMP_SYS(fchown),
               SCMP_SYS(lchown), SCMP_SYS(fchownat), SCMP_SYS(utime), SCMP_SYS(utimes), SCMP_SYS(futimesat),
               SCMP_SYS(utimensat)});
    answer(ENOTSUP, {SCMP_SYS(setxattr), SCMP_SYS(lsetxattr), SCMP_SYS(fsetxattr), kSetxattrat, SCMP_SYS(removexattr),
                     SCMP_SYS(lremovexattr), SCMP_SYS(fremovexattr), kRemovexattrat});
  }
  const Descriptor file(memfd_create("filter", MFD_CLOEXEC));
  require(built && seccomp_export_bpf(rules.get(), file.get()) == 0, "libseccomp could not build the sandbox's filter");
  return read_file(fmt::format("/proc/self/fd/{}", file.get()));
}

}  // namespace wd::forge
