#include "forge/judge/compiler.h"

#include <atomic>
#include <csignal>
#include <future>

#include "base/cores.h"
#include "base/error.h"
#include "forge/judge/policy.h"
#include "forge/judge/recipe.h"
#include "forge/judge/resources.h"
#include "forge/judge/tools.h"
#include "forge/system/sandbox.h"
#include "forge/system/text.h"

namespace wd::forge {
namespace {

constexpr std::size_t kLogBytes = 8000;
constexpr std::uint64_t kCompilerMemoryBytes = std::uint64_t{16} << 30;
constexpr std::uint64_t kMaxLibraryBytes = std::uint64_t{256} << 20;

// Calls work(0) to work(count - 1), one on each core, and passes on an exception.
template <class Work>
void side_by_side(std::size_t count, const Work& work) {
  std::atomic<std::size_t> next = 0;
  std::vector<std::future<void>> threads(std::min<std::size_t>(count, usable_cores()));
  for (std::future<void>& thread : threads) {
    thread = std::async(std::launch::async, [&] {
      for (std::size_t i = next++; i < count; i = next++) work(i);
    });
  }
  for (std::future<void>& thread : threads) thread.get();
}

class Builder {
 public:
  Builder(const Solution& solution, const Recipe& recipe, const CompileOptions& options)
      : solution_(solution), recipe_(recipe), options_(options) {}

  // Leaves log.txt in the folder, and the library or a file named "failed".
  void build_into(const fs::path& folder) {
    write_sources(solution_, scratch_.path() / "src");
    for (const Source& file : recipe_.extra_files) write_file(scratch_.path() / file.path, file.content);
    const bool ok = compile_sources() && (recipe_.link.empty() || link(folder));
    if (!ok) blame_host();
    if (const std::string usage = take_resource_usage(log_); !usage.empty()) write_file(folder / kResourcesName, usage);
    write_file(folder / "log.txt", printable(shorten(trim(log_), kLogBytes)));
    if (!ok) write_file(folder / "failed", "");
  }

  // False after a time-out, or for want of a library, which may have changed by the next try.
  [[nodiscard]] bool repeatable() const { return repeatable_; }

 private:
  // The judge's own limits end the whole group, so a compiler that was killed alone met the kernel's.
  void blame_host() const {
    blame_full_disk(scratch_.path(), log_);
    if (killed_ || contains(log_, "Killed signal"))
      fail(ErrorKind::kDevice, "the compiler was killed, perhaps for want of memory");
  }

  [[nodiscard]] ProcessResult run(const Words& command) const {
    ProcessSpec spec = sandboxed(command, {scratch_.path(), recipe_.readable, false});
    spec.timeout_seconds = options_.timeout_seconds;
    spec.max_memory_bytes = kCompilerMemoryBytes;
    spec.kept_output_bytes = spec.max_output_bytes;
    spec.stop = options_.stop;
    ProcessResult result = unwrap(run_process(spec));
    require(!options_.stop.stop_requested(), "interrupted");
    return result;
  }

  bool record(const ProcessResult& result) {
    log_ += result.out;
    if (result.ending != Ending::kExited) log_ += fmt::format("The compiler {}.\n", result.describe());
    killed_ = killed_ || (result.ending == Ending::kSignalled && result.code == SIGKILL);
    repeatable_ = repeatable_ && result.ending == Ending::kExited && !contains(result.out, "cannot find -l");
    return result.ok();
  }

  bool object(const std::string& objection) {
    log_ += objection;
    return objection.empty();
  }

  bool compile_sources() {
    if (recipe_.compile.empty()) return object("No source is a .cpp file, or a .cu file built for a GPU.");
    for (const Words& command : recipe_.generate) {
      if (!record(run(command))) return false;
    }
    std::vector<ProcessResult> results(recipe_.compile.size());
    side_by_side(results.size(), [&](std::size_t i) { results[i] = run(recipe_.compile[i]); });
    bool ok = true;
    for (const ProcessResult& result : results) ok = record(result) && ok;
    return ok;
  }

  bool link(const fs::path& folder) {
    Words list = {"nm", "--undefined-only", "--format=posix"};
    list.insert(list.end(), recipe_.objects.begin(), recipe_.objects.end());
    const ProcessResult imports = run(list);
    if (!imports.ok()) return repeatable_ = record(imports);
    Words symbols = split(imports.out, '\n');
    for (std::string& line : symbols) line = line.substr(0, line.find(' '));
    if (!object(check_imports(solution_, symbols)) || !record(run(recipe_.link))) return false;
    // The candidate's flags ran in that folder, so this could be a link to any file.
    const fs::path library = scratch_.path() / kLibraryName;
    if (!fs::is_regular_file(fs::symlink_status(library)) || fs::file_size(library) > kMaxLibraryBytes) {
      return object("The linker made no library, or one of more than 256 MiB.");
    }
    write_file(folder / kLibraryName, read_file(library, kMaxLibraryBytes));
    return true;
  }

  const Solution& solution_;
  const Recipe& recipe_;
  const CompileOptions& options_;
  TempDir scratch_;
  std::string log_;
  bool repeatable_ = true;
  bool killed_ = false;
};

fs::path cache_entry(const Solution& solution, const Recipe& recipe, const CompileOptions& options) {
  std::string identity = "build 1\n" + digest_of(solution) + join(solution.dependencies, "\n") + recipe.toolchain;
  for (const Words& command : recipe.compile) identity += join(command, "\n");
  return fs::absolute(options.cache_dir) / "builds" / sha256(identity + join(recipe.link, "\n"));
}

Build read_build(const fs::path& folder, bool cached) {
  Build build;
  build.ok = !fs::exists(folder / "failed");
  build.log = read_file(folder / "log.txt");
  if (fs::exists(folder / kLibraryName)) build.library = folder / kLibraryName;
  if (fs::exists(folder / kResourcesName)) build.resources = read_file(folder / kResourcesName);
  build.cached = cached;
  return build;
}

}  // namespace

fs::path default_cache_dir() {
  if (const std::string chosen = variable("WARPFORGE_CACHE"); !chosen.empty()) return fs::absolute(chosen);
  if (const fs::path caches = variable("XDG_CACHE_HOME"); caches.is_absolute()) return caches / "warpforge";
  const fs::path home = variable("HOME");
  return home.is_absolute() ? home / ".cache/warpforge" : fs::absolute(".warpforge-cache");
}

Build compile(const Solution& solution, const Target& target, const CompileOptions& options) {
  const bool cuda = target.device == Device::kCuda;
  require(!cuda || (target.arch.size() > 4 && target.arch.starts_with("sm_")),
          "the architecture must read like sm_90a, not \"{}\"", target.arch);
  Build build;
  if (solution.needs_gpu() != cuda && solution.language() != "pytorch") {
    build.log = fmt::format("{} does not run on the {}.", solution.language(), cuda ? "GPU" : "CPU");
    return build;
  }
  if (cuda && solution.binding == Binding::kTorch && !find_python().cuda) {
    build.ok = build.deferred = true;
    return build;
  }
  const Recipe recipe = recipe_for(solution, target);
  const fs::path entry = cache_entry(solution, recipe, options);
  if (fs::exists(entry / "log.txt")) return read_build(entry, true);

  const TempDir staging(entry.parent_path());
  Builder builder(solution, recipe, options);
  builder.build_into(staging.path());
  if (!builder.repeatable() && fs::exists(staging.path() / "failed")) return read_build(staging.path(), false);
  std::error_code built_meanwhile;
  fs::rename(staging.path(), entry, built_meanwhile);
  return read_build(entry, false);
}

std::optional<Build> find_build(const Solution& solution, const Target& target, const CompileOptions& options) {
  const fs::path entry = cache_entry(solution, recipe_for(solution, target), options);
  return fs::exists(entry / "log.txt") ? std::optional(read_build(entry, true)) : std::nullopt;
}

std::vector<Build> compile_all(const std::vector<Solution>& solutions, const Target& target,
                               const CompileOptions& options) {
  std::vector<Build> builds(solutions.size());
  side_by_side(builds.size(), [&](std::size_t i) { builds[i] = compile(solutions[i], target, options); });
  return builds;
}

}  // namespace wd::forge
