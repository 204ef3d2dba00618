// build: a run's winners as files, which is how the Python package reads a run.
#include <algorithm>
#include <memory>

#include "base/error.h"
#include "forge/campaign/report/summary.h"
#include "forge/campaign/workers/briefing.h"
#include "forge/cli/judging.h"
#include "forge/system/text.h"

namespace wd::forge {
namespace {

struct Settings {
  std::string run;
  std::string out;
  std::string problem;
  bool sources_only = false;
};

// By its whole name, or by its folder's if that is not ambiguous.
ProblemResult result_named(std::vector<ProblemResult> results, const std::string& name) {
  const bool whole = std::ranges::any_of(results, [&](const ProblemResult& one) { return one.problem.name == name; });
  std::erase_if(results, [&](const ProblemResult& one) { return (whole ? one.problem.name : one.artifact()) != name; });
  require(!results.empty(), "this run has no problem named \"{}\"; `warpforge status` lists them", printable(name));
  require(results.size() == 1, "\"{}\" could be {} or {}", name, results.front().problem.name,
          results.back().problem.name);
  require(results.front().solved(), "{}: no kernel has passed", name);
  return results.front();
}

void write_winner(Run& run, const ProblemResult& result, const Settings& settings, const fs::path& folder) {
  const Problem& problem = run.problem_of(result.best.track);
  const Solution solution = run.solution_of(result.best.id);
  const Verdict verdict = run.ledger().last_verdict(result.best.id).value();
  for (const auto& [path, content] : files_of(solution)) write_file(folder / path, content);
  write_file(folder / "definition.json", problem.definition.json);
  write_file(folder / "traces.jsonl", to_jsonl(verdict));
  write_file(folder / "name.txt", result.problem.name);
  write_file(folder / "origin.txt", problem.directory.string());
  const fs::path rules = problem.directory / "warpforge.json";
  if (fs::exists(rules)) write_file(folder / "warpforge.json", read_text(rules));
  if (settings.sources_only) return;

  const bool on_cpu = verdict.traces.front().performance.value().timer == "host";
  CompileOptions options;
  options.stop = interruption();
  const Build build = compile(solution, device_facts(resolve_device(on_cpu ? "cpu" : "cuda")).target, options);
  require(build.ok, "{}: its winner does not build here:\n{}", result.problem.name, build.log);
  require(!build.deferred, "{}: its winner needs a torch with CUDA", result.problem.name);
  if (!build.library.empty()) fs::copy_file(build.library, folder / "kernel.so");
}

int build(const Settings& settings) {
  require(!fs::exists(settings.out) || (fs::is_directory(settings.out) && fs::is_empty(settings.out)),
          "{}: it exists already; choose a new folder", settings.out);
  Run run(settings.run);
  std::vector<ProblemResult> results = summarise(run.ledger()).results;
  if (!settings.problem.empty()) results = {result_named(results, settings.problem)};
  for (const ProblemResult& result : results) {
    if (!result.solved()) continue;
    const fs::path folder = fs::path(settings.out) / std::to_string(result.problem.id);
    write_winner(run, result, settings, folder);
    print(printable(fmt::format("{}: {}\n", result.problem.name, folder.string())));
  }
  return 0;
}

Action declare(Arguments& arguments) {
  auto settings = std::make_shared<Settings>();
  arguments.add("RUN_DIR", settings->run, "The run's folder");
  arguments.add_required("--out", settings->out, "A new folder, which gets a folder for each solved problem");
  arguments.add("--problem", settings->problem, "Only this problem");
  arguments.add("--sources-only", settings->sources_only, "Compile nothing");
  return [settings] { return build(*settings); };
}

const Command kBuild("build", "Compile a run's winners for this host", declare);

}  // namespace
}  // namespace wd::forge
