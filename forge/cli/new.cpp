// new: runner/new.py does the work, confined, and only a problem that loads is kept.
#include <memory>

#include "base/error.h"
#include "forge/cli/judging.h"
#include "forge/judge/tools.h"
#include "forge/system/sandbox.h"
#include "forge/system/text.h"

namespace wd::forge {
namespace {

constexpr double kSeconds = 900;

struct Settings {
  std::string file;
  std::string out;
  std::string function;
};

// The file's code could have left a link to anything.
std::optional<std::string> left_in(const fs::path& scratch, const fs::path& name) {
  const fs::path file = scratch / name;
  if (!fs::is_regular_file(file) || fs::canonical(file) != file) return std::nullopt;
  return read_file(file);
}

void convert(const Settings& settings, const std::string& name, const fs::path& scratch) {
  const fs::path copy = scratch / "given" / fs::path(settings.file).filename();
  write_file(copy, read_text(settings.file));
  ProcessSpec spec = sandboxed({find_python().executable, runtime_dir() / "new.py", copy, name, settings.function},
                               {scratch, find_python().folders});
  spec.environment["CUDA_VISIBLE_DEVICES"] = "";
  spec.timeout_seconds = kSeconds;
  spec.max_memory_bytes = JudgeOptions{}.max_memory_bytes;
  spec.kept_output_bytes = 2000;
  spec.stop = interruption();
  const ProcessResult result = unwrap(run_process(spec));
  require(!spec.stop.stop_requested(), "interrupted");
  if (result.ok() && left_in(scratch, "problem/definition.json")) return;
  blame_full_disk(scratch, result.out);
  const std::string ending = fmt::format("its process {}. {}", result.describe(), trim(result.out));
  fail(ErrorKind::kBadFile, "{}: {}", settings.file, printable(left_in(scratch, "reason.txt").value_or(ending)));
}

int make_problem(const Settings& settings) {
  require(!settings.out.empty(), "--out must name a folder");
  fs::path out = fs::weakly_canonical(fs::absolute(settings.out));
  if (!out.has_filename()) out = out.parent_path();
  require(!fs::exists(out) || (fs::is_directory(out) && fs::is_empty(out)),
          "{}: it exists already; choose a new folder", settings.out);
  check_sandbox();
  const TempDir scratch;
  convert(settings, out.filename(), scratch.path());

  const TempDir aside(out.parent_path());
  const fs::path fresh = aside.path() / "problem";
  for (const char* name : {"definition.json", "workload.jsonl", kHeldOutFile, "warpforge.json"}) {
    if (const auto text = left_in(scratch.path(), fs::path("problem") / name)) write_file(fresh / name, *text);
  }
  const Problem problem = load_problem(fresh);
  std::string sizes = "no axis may vary";
  if (fs::exists(fresh / kHeldOutFile)) {
    sizes = describe(problem.definition, problem.workloads.front());
    for (const Workload& workload : load_held_out(fresh).workloads)
      sizes += "; held out: " + describe(problem.definition, workload);
  }
  fs::rename(fresh, out);
  print(printable(fmt::format("{}: {}\n", settings.out, sizes)));
  return 0;
}

Action declare(Arguments& arguments) {
  auto settings = std::make_shared<Settings>();
  arguments.add("FILE", settings->file, "Python with get_inputs(), and a class Model as in KernelBench or a function");
  arguments.add_required("--out", settings->out, "A new folder, which names the problem");
  arguments.add("--function", settings->function, "The function to use, if the file has several");
  return [settings] { return make_problem(*settings); };
}

const Command kNew("new", "Make a problem from a PyTorch model or function", declare);

}  // namespace
}  // namespace wd::forge
