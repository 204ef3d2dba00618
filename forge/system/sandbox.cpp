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

// Nothing is mounted from inside the scratch folder, where an earlier program could have left a link.
Words bubblewrap(const Sandbox& sandbox, const Words& temporary_folder) {
  Words words = {"bwrap", "--unshare-all", "--die-with-parent", "--cap-drop", "ALL"};
  add(words, {"--proc", "/proc", "--dev", "/dev", "--bind", sandbox.scratch, "/dev/shm"});
  add(words, temporary_folder);
  add_readable(words, with_system(sandbox.readable));
  if (sandbox.gpu) add_gpus(words);
  add(words, {"--bind", sandbox.scratch, sandbox.scratch, "--remount-ro", "/dev", "--remount-ro", "/", "--"});
  return words;
}

ProcessSpec confined(Words argv, const Sandbox& sandbox, const Words& temporary_folder) {
  ProcessSpec spec;
  if (!temporary_folder.empty()) spec.argv = bubblewrap(sandbox, temporary_folder);
  spec.argv.insert(spec.argv.end(), std::move_iterator(argv.begin()), std::move_iterator(argv.end()));
  spec.directory = sandbox.scratch;
  spec.environment = plain_environment(sandbox.scratch);
  spec.environment["TMPDIR"] = sandbox.scratch;
  spec.max_output_bytes = std::uint64_t{16} << 20;
  spec.max_file_bytes = std::uint64_t{1} << 30;
  spec.max_processes = 128;
  spec.kept_output_bytes = 8U << 10;
  spec.merge_output = true;
  spec.confine = true;
  return spec;
}

// The arguments with which this host's bubblewrap makes /tmp, or none if it does not run. One that is too old to limit
// the folder's size leaves it read-only.
Words probe_bubblewrap() {
  if (variable("WARPFORGE_SANDBOX") != "seccomp" && find_program("bwrap")) {
    const TempDir scratch;
    for (const Words& form : {Words{"--size", "268435456", "--tmpfs", "/tmp"}, Words{"--dir", "/tmp"}}) {
      ProcessSpec probe = confined({"/bin/true"}, {scratch.path(), {}, false}, form);
      probe.timeout_seconds = 30;
      if (run_process(probe).ok()) return form;
    }
  }
  // With no namespace to hide them, this keeps our environment and memory from other processes of this user.
  prctl(PR_SET_DUMPABLE, 0);
  return {};
}

const Words& temporary_folder_arguments() {
  static const Words arguments = probe_bubblewrap();
  return arguments;
}

}  // namespace

std::string sandbox_kind() { return temporary_folder_arguments().empty() ? "seccomp" : "bubblewrap"; }

Environment plain_environment(const fs::path& home) {
  Environment plain = {{"HOME", home}, {"LANG", "C.UTF-8"}, {"USER", "warpforge"}};
  Environment all = current_environment();
  for (const char* name : {"PATH", "LD_LIBRARY_PATH", "PYTHONPATH", "PYTHONPYCACHEPREFIX", "CUDA_HOME",
                           "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "OMP_NUM_THREADS"}) {
    if (all.contains(name)) plain[name] = all[name];
  }
  return plain;
}

ProcessSpec sandboxed(std::vector<std::string> argv, const Sandbox& sandbox) {
  return confined(std::move(argv), sandbox, temporary_folder_arguments());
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
