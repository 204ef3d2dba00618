#include "forge/system/sandbox.h"

#include <sys/prctl.h>

#include <algorithm>
#include <csignal>

#include "base/error.h"
#include "forge/system/installation.h"
#include "forge/system/text.h"

namespace wd::forge {
namespace {

using Words = std::vector<std::string>;

struct Method {
  std::string kind;
  Words bubblewrap;  // the program, and the arguments with which it makes /tmp
};

void add(Words& words, const Words& more) { words.insert(words.end(), more.begin(), more.end()); }

// From each place to the real path behind it, without those that lie inside another.
std::map<fs::path, fs::path> readable_places(std::vector<fs::path> paths) {
  paths.insert(paths.end(), {"/usr", "/bin", "/sbin", "/lib", "/lib64", "/sys", "/etc/alternatives", "/etc/ld.so.cache",
                             "/etc/ld.so.conf", "/etc/ld.so.conf.d", "/etc/passwd", "/etc/group", runtime_dir(),
                             variable("PYTHONPYCACHEPREFIX")});
  for (const std::string& folder : split(variable("LD_LIBRARY_PATH"), ':')) paths.emplace_back(folder);
  // Sorted, so that a folder comes before what it holds.
  std::map<fs::path, fs::path> places;
  for (const fs::path& path : paths) {
    std::error_code missing;
    const fs::path real = fs::canonical(path, missing);
    if (missing || path.is_relative() || real == "/" || real == "/tmp") continue;
    places[real] = places[path.lexically_normal()] = real;
  }
  fs::path outer;
  std::erase_if(places, [&](const auto& place) {
    const bool inside = !outer.empty() && stays_inside(place.first.lexically_relative(outer));
    if (!inside) outer = place.first;
    return inside;
  });
  return places;
}

std::vector<fs::path> gpu_files(const Sandbox& sandbox) {
  std::vector<fs::path> files;
  for (const auto& entry : fs::directory_iterator("/dev")) {
    const std::string name = entry.path().filename();
    if (sandbox.gpu && (name.starts_with("nvidia") || name == "dxg")) files.push_back(entry.path());
  }
  return files;
}

// Nothing is mounted from inside the scratch folder, where an earlier program could have left a link.
Words bubblewrap(const Sandbox& sandbox, Words words) {
  add(words, {"--unshare-all", "--die-with-parent", "--cap-drop", "ALL"});
  add(words, {"--proc", "/proc", "--dev", "/dev", "--bind", sandbox.scratch, "/dev/shm"});
  for (const auto& [place, real] : readable_places(sandbox.readable)) add(words, {"--ro-bind", real, place});
  for (const fs::path& file : gpu_files(sandbox)) add(words, {"--dev-bind", file, file});
  if (!sandbox.cache.empty()) add(words, {"--bind", sandbox.cache, sandbox.cache});
  add(words, {"--bind", sandbox.scratch, sandbox.scratch, "--remount-ro", "/dev", "--remount-ro", "/", "--"});
  return words;
}

// The CUDA driver names its threads through /proc/self.
Words landlock(const Sandbox& sandbox) {
  Words words = {runtime_dir() / "warpforge-runner", "landlock", "read", "/proc", "write", sandbox.scratch};
  for (const auto& place : readable_places(sandbox.readable)) add(words, {"read", place.second});
  for (const char* file : {"/dev/null", "/dev/zero", "/dev/urandom", "/dev/random", "/proc/self"})
    add(words, {"write", file});
  for (const fs::path& file : gpu_files(sandbox)) add(words, {"write", file});
  if (!sandbox.cache.empty()) add(words, {"write", sandbox.cache});
  words.emplace_back("--");
  return words;
}

ProcessSpec confined(const Words& argv, const Sandbox& sandbox, const Method& method) {
  ProcessSpec spec;
  if (method.kind == "bubblewrap") spec.argv = bubblewrap(sandbox, method.bubblewrap);
  add(spec.argv, sandbox.supervisor);
  if (method.kind == "landlock") add(spec.argv, landlock(sandbox));
  add(spec.argv, argv);
  spec.directory = sandbox.scratch;
  spec.environment = plain_environment(sandbox.scratch);
  spec.environment["TMPDIR"] = sandbox.scratch;
  spec.max_output_bytes = std::uint64_t{16} << 20;
  spec.max_file_bytes = std::uint64_t{1} << 30;
  spec.max_processes = 128;
  spec.kept_output_bytes = 8U << 10;
  spec.merge_output = true;
  spec.filter = method.kind == "landlock" ? Filter::kAndMetadata : Filter::kConfine;
  return spec;
}

// The best first.
std::vector<Method> methods() {
  std::vector<fs::path> names = {"bwrap"};
  for (const char* path : {"apt/usr/bin/bwrap", "conda/bin/bwrap"})
    std::ranges::copy(fetched_places(path), std::back_inserter(names));
  std::vector<Method> found;
  for (const fs::path& name : names) {
    const std::optional<fs::path> program = find_program(name);
    if (!program) continue;
    found.push_back({"bubblewrap", {*program, "--size", "268435456", "--tmpfs", "/tmp"}});
    found.push_back({"bubblewrap", {*program, "--dir", "/tmp"}});  // too old to limit the size, so read-only
  }
  found.push_back({"landlock", {}});
  return found;
}

Method choose_method() {
  // This keeps our environment and memory from other processes of this user.
  prctl(PR_SET_DUMPABLE, 0);
  const std::string wanted = variable("WARPFORGE_SANDBOX");
  if (wanted == kUnconfined) return {wanted, {}};
  require(wanted.empty() || wanted == "bubblewrap" || wanted == "landlock",
          "WARPFORGE_SANDBOX must be bubblewrap, landlock or seccomp, not \"{}\"", wanted);
  const TempDir scratch;
  std::string cause = "bubblewrap is not installed";
  for (const Method& method : methods()) {
    if (!wanted.empty() && wanted != method.kind) continue;
    ProcessSpec probe = confined({"/bin/true"}, {scratch.path(), {}}, method);
    probe.timeout_seconds = 120;
    const ProcessResult result = run_process(probe);
    if (result.ok()) return method;
    cause = trim(result.out);
  }
  fail(ErrorKind::kUnsupported,
       "no sandbox works here ({}). Install bubblewrap and allow user namespaces, or use Linux 6.2 or later with "
       "Landlock. WARPFORGE_SANDBOX=seccomp does without, and lets problems and candidates read and write your files",
       cause);
}

const Method& method() {
  static const Method chosen = choose_method();
  return chosen;
}

}  // namespace

const std::string& sandbox_kind() { return method().kind; }

int sandbox_processes() { return sandbox_kind() == "bubblewrap" ? 2 : 0; }

Environment plain_environment(const fs::path& home) {
  Environment plain = variables_named({"PATH", "LD_LIBRARY_PATH", "PYTHONPATH", "PYTHONPYCACHEPREFIX", "CUDA_HOME",
                                       "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "OMP_NUM_THREADS"});
  plain.insert({{"HOME", home}, {"LANG", "C.UTF-8"}, {"USER", "warpforge"}});
  return plain;
}

ProcessSpec sandboxed(const std::vector<std::string>& argv, const Sandbox& sandbox) {
  return confined(argv, sandbox, method());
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
