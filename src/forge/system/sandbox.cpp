#include "forge/system/sandbox.h"

#include <sys/prctl.h>

#include <csignal>

#include "forge/system/text.h"

namespace wd::forge {
namespace {

using Words = std::vector<std::string>;

void add(Words& words, const Words& more) { words.insert(words.end(), more.begin(), more.end()); }

void add_readable(Words& words, const std::vector<fs::path>& paths) {
  // Sorted, so that a folder comes before what it holds.
  std::map<fs::path, fs::path> sources;
  for (const fs::path& path : paths) {
    std::error_code missing;
    const fs::path real = fs::canonical(path, missing);
    if (missing || path.is_relative() || real == "/" || real == "/tmp") continue;
    sources[real] = sources[path.lexically_normal()] = real;
  }
  fs::path mounted;
  for (const auto& [place, real] : sources) {
    if (!mounted.empty() && stays_inside(place.lexically_relative(mounted))) continue;
    add(words, {"--ro-bind", real, place});
    mounted = place;
  }
}

std::vector<fs::path> with_system(std::vector<fs::path> paths) {
  paths.insert(paths.end(), {"/usr", "/bin", "/sbin", "/lib", "/lib64", "/sys", "/etc/alternatives", "/etc/ld.so.cache",
                             "/etc/ld.so.conf", "/etc/ld.so.conf.d", "/etc/passwd", "/etc/group"});
  for (const std::string& folder : split(variable("LD_LIBRARY_PATH"), ':')) paths.emplace_back(folder);
  return paths;
}

void add_gpus(Words& words) {
  for (const auto& entry : fs::directory_iterator("/dev")) {
    const std::string name = entry.path().filename();
    if (name.starts_with("nvidia") || name == "dxg") add(words, {"--dev-bind", entry.path(), entry.path()});
  }
}

Words bubblewrap(const Sandbox& sandbox) {
  Words words = {"bwrap", "--unshare-all", "--die-with-parent", "--cap-drop", "ALL", "--proc", "/proc",
                 "--dev", "/dev"};
  const fs::path temporary = sandbox.scratch / "tmp";
  add(words, {"--bind", temporary, "/tmp", "--bind", temporary, "/dev/shm"});
  add_readable(words, with_system(sandbox.readable));
  if (sandbox.gpu) add_gpus(words);
  add(words, {"--bind", sandbox.scratch, sandbox.scratch, "--remount-ro", "/dev", "--remount-ro", "/", "--"});
  return words;
}

ProcessSpec confined(Words argv, const Sandbox& sandbox, bool use_bubblewrap) {
  fs::create_directories(sandbox.scratch / "tmp");
  ProcessSpec spec;
  if (use_bubblewrap) spec.argv = bubblewrap(sandbox);
  spec.argv.insert(spec.argv.end(), std::move_iterator(argv.begin()), std::move_iterator(argv.end()));
  spec.directory = sandbox.scratch;
  spec.environment = plain_environment(sandbox.scratch);
  spec.environment["TMPDIR"] = sandbox.scratch / "tmp";
  spec.max_output_bytes = std::uint64_t{16} << 20;
  spec.max_file_bytes = std::uint64_t{1} << 30;
  spec.max_processes = 128;
  spec.kept_output_bytes = 8U << 10;
  spec.merge_output = true;
  spec.confine = true;
  return spec;
}

bool bubblewrap_works() {
  if (variable("WARPFORGE_SANDBOX") == "seccomp" || !find_program("bwrap")) return false;
  const TempDir scratch;
  ProcessSpec probe = confined({"/bin/true"}, {scratch.path(), {}, false}, true);
  probe.timeout_seconds = 30;
  return run_process(probe).ok();
}

}  // namespace

const std::string& sandbox_kind() {
  static const std::string kind = [] {
    if (bubblewrap_works()) return "bubblewrap";
    // With no namespace to hide it, this keeps our environment and memory from other processes of this user.
    prctl(PR_SET_DUMPABLE, 0);
    return "seccomp";
  }();
  return kind;
}

Environment plain_environment(const fs::path& home) {
  Environment plain = {{"HOME", home}, {"LANG", "C.UTF-8"}, {"USER", "warpforge"}};
  Environment all = current_environment();
  for (const char* name : {"PATH", "LD_LIBRARY_PATH", "PYTHONPATH", "CUDA_HOME", "CUDA_VISIBLE_DEVICES",
                           "CUDA_DEVICE_ORDER", "OMP_NUM_THREADS"}) {
    if (all.contains(name)) plain[name] = all[name];
  }
  return plain;
}

ProcessSpec sandboxed(std::vector<std::string> argv, const Sandbox& sandbox) {
  return confined(std::move(argv), sandbox, sandbox_kind() == "bubblewrap");
}

ProcessResult unwrap(ProcessResult result) {
  constexpr int kSignalBase = 128;
  if (result.ending == Ending::kExited && result.code > kSignalBase && result.code < kSignalBase + NSIG) {
    result.ending = Ending::kSignalled;
    result.code -= kSignalBase;
  }
  return result;
}

}  // namespace wd::forge
