#include "forge/campaign/workers/briefing.h"

#include <algorithm>

#include "base/error.h"
#include "forge/campaign/resources.h"
#include "forge/campaign/workers/lessons.h"
#include "forge/system/text.h"

namespace wd::forge {
namespace {

constexpr std::size_t kListedWorkloads = 48;
constexpr std::size_t kListedAttempts = 30;
constexpr std::size_t kMaxFeedbackBytes = 12'000;
constexpr std::size_t kMaxBorrowedBytes = 24'000;
constexpr std::string_view kProtocolFile = "PROTOCOL.md";

std::string fenced(std::string_view text) {
  std::string fence = "```";
  while (contains(text, fence)) fence += '`';
  return fmt::format("{0}\n{1}\n{0}\n", fence, trim(text));
}

std::string listing(const Solution& solution) {
  std::string text;
  for (const Source& source : solution.sources) text += fmt::format("\n`{}`:\n{}", source.path, fenced(source.content));
  return text;
}

std::string signature(const std::vector<TensorSpec>& tensors, std::string_view role) {
  std::string text;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const TensorSpec& tensor = tensors[i];
    text += fmt::format("- {}[{}] `{}`: {} {}\n", role, i, tensor.name, name_of(tensor.dtype),
                        tensor.scalar ? "scalar" : "[" + join(tensor.shape, ", ") + "]");
  }
  return text;
}

std::string fixed_axes(const Definition& definition) {
  std::string text;
  for (const Axis& axis : definition.axes) {
    if (axis.kind == Axis::Kind::kConst) text += fmt::format("- {} = {}\n", axis.name, axis.value);
    if (axis.kind == Axis::Kind::kExpr) text += fmt::format("- {} = {}\n", axis.name, axis.expression);
  }
  return text;
}

std::string problem_section(Run& run, const Track& track) {
  const Definition& definition = run.problem_of(track.id).definition;
  const Target target = run.target();
  const bool on_gpu = target.device == Device::kCuda;
  const std::string any = on_gpu ? "any of cuda_cpp, cute_dsl, triton, pytorch" : "cpp (or pytorch)";
  const std::string kind(trim((on_gpu ? "GPU " : "CPU ") + run.ledger().run().hardware));
  const std::string direction = run.ledger().directive(track.id).direction;
  return fmt::format("# Task: {}\n\n{}\n\nDevice: {}. Language: {}.\n\n{}{}{}\n## Reference\n\n{}{}", track.name,
                     definition.description, trim(kind + " " + target.arch),
                     track.language.empty() ? any : track.language, signature(definition.inputs, "inputs"),
                     signature(definition.outputs, "outputs"), fixed_axes(definition), fenced(definition.reference),
                     direction.empty() ? "" : "\n## Direction from the planner\n\n" + printable(direction) + "\n");
}

std::string workloads_section(const Problem& problem) {
  std::string text = fmt::format("\n## Workloads ({})\n\n", problem.workloads.size());
  for (std::size_t i = 0; i < std::min(problem.workloads.size(), kListedWorkloads); ++i) {
    const Workload& workload = problem.workloads[i];
    text += fmt::format("- {} (atol {:g}, rtol {:g})\n", describe(problem.definition, workload),
                        workload.tolerance.max_atol, workload.tolerance.max_rtol);
  }
  return text;
}

std::string baseline_section(const Rules& rules) {
  if (rules.baseline) return "\n## Baseline\n" + listing(*rules.baseline);
  return fmt::format("\n## Baseline\n\nThe reference, {}.\n",
                     rules.eager_baseline ? "as written" : "eager or under torch.compile, whichever is faster");
}

std::string best_section(Run& run, const Track& track) {
  const Id leader = run.ledger().leader_of(track.id);
  if (leader == 0) return "\n## Best so far\n\nNo candidate has passed yet.\n";
  return "\n## Best so far\n\n" + feedback_on(run, run.ledger().attempt(leader)) + listing(run.solution_of(leader));
}

std::string history_section(Run& run, const Track& track) {
  const std::vector<Attempt> attempts = run.ledger().attempts_of(track.id);
  if (attempts.empty()) return "";
  std::string text = fmt::format("\n## Attempts so far ({}, newest first)\n\n", attempts.size());
  for (std::size_t i = 1; i <= std::min(attempts.size(), kListedAttempts); ++i) {
    const Attempt& attempt = attempts[attempts.size() - i];
    text += fmt::format("- {} by {}: {} -> {}\n", attempt.id, attempt.worker,
                        attempt.note.empty() ? "(no note)" : attempt.note, attempt.summary());
  }
  const auto failure = std::ranges::find(attempts.rbegin(), attempts.rend(), stage::kFailed, &Attempt::stage);
  if (failure != attempts.rend() && failure->id > track.best) {
    text += fmt::format("\nThe latest failure, attempt {}:\n\n{}", failure->id, fenced(printable(failure->reason)));
  }
  return text;
}

std::string lessons_section(Run& run, const Track& track) {
  const std::vector<Lesson> lessons = lessons_for(run, track);
  if (lessons.empty()) return "";
  std::string text = "\n## Lessons from similar problems\n";
  for (const Lesson& lesson : lessons) {
    text += "\n" + lesson.account;
    // One kernel to borrow from is enough.
    const std::string source = &lesson == &lessons.front() && lesson.winner ? listing(*lesson.winner) : "";
    if (!source.empty() && source.size() <= kMaxBorrowedBytes) text += "\nIts best kernel:\n" + source;
  }
  return printable(run.secrets().redact(text));
}

// An offline run has compiled a candidate long before its verdict comes.
std::string resources_of_pending(Run& run, const Attempt& attempt) {
  if (!run.is_offline() || attempt.stage != stage::kExported) return "";
  try {
    return find_build(run.solution_of(attempt.id), run.target()).value_or(Build{}).resources;
  } catch (const Error&) {
    return "";  // `status` may be called on a host with no compiler
  }
}

}  // namespace

void install_documents(const Run& run) {
  const Config& config = run.config();
  const std::string protocol =
      config.protocol.empty() ? std::string(resource("protocol.md")) : read_text(config.protocol);
  std::map<fs::path, std::string> copies;
  for (const auto& [language, paths] : config.references) {
    for (const fs::path& path : paths) {
      require(copies.emplace(language / path.filename(), read_text(path)).second,
              "two reference documents for {} are named {}", language, path.filename().string());
    }
  }
  write_file(run.folder() / kProtocolFile, protocol);
  for (const auto& [path, text] : copies) write_file(run.folder() / "references" / path, text);
}

std::string protocol_of(const Run& run) { return read_text(run.folder() / kProtocolFile); }

std::vector<Source> references_for(const Run& run, const std::string& language) {
  std::vector<Source> documents;
  for (const auto& [audience, paths] : run.config().references) {
    if (audience != "all" && audience != language && !language.empty()) continue;
    for (const fs::path& path : paths) {
      const fs::path name = "references" / (audience / path.filename());
      documents.push_back({name, read_text(run.folder() / name)});
    }
  }
  return documents;
}

std::string task_for(Run& run, const Track& track, std::size_t max_bytes) {
  const Problem& problem = run.problem_of(track.id);
  std::vector<std::string> sections = {problem_section(run, track),     workloads_section(problem),
                                       baseline_section(problem.rules), best_section(run, track),
                                       history_section(run, track),     lessons_section(run, track)};
  // The least needed give way first; the problem itself never does.
  constexpr std::size_t kStubBytes = 160;
  for (const std::size_t index : {5, 4, 2, 1, 3}) {
    const std::size_t size = join(sections, "").size();
    std::string& section = sections[index];
    if (size <= max_bytes) break;
    section = shorten(section, std::max(kStubBytes, section.size() - std::min(section.size(), size - max_bytes)));
  }
  return join(sections, "");
}

std::string feedback_on(Run& run, const Attempt& attempt) {
  std::string text =
      fmt::format("Attempt {} on {}: {}\n", attempt.id, run.ledger().track(attempt.track).label(), attempt.summary());
  if (attempt.tries > 0 && !attempt.settled() && !attempt.reason.empty()) {
    text += fmt::format("It is queued again: {}.\n", attempt.reason);
  }
  const std::optional<Verdict> verdict = run.ledger().last_verdict(attempt.id);
  if (verdict) text += "\n" + fenced(shorten(to_table(*verdict), kMaxFeedbackBytes));
  const std::string diagnosis = verdict ? diagnosis_of(*verdict) : resources_of_pending(run, attempt);
  if (!diagnosis.empty()) text += "\nWhat it uses of the device:\n\n" + fenced(shorten(diagnosis, kMaxFeedbackBytes));
  return printable(text);
}

fs::path prepare_work_folder(Run& run, const WorkerRecord& worker) {
  const Track track = run.ledger().track(worker.track);
  const Problem& problem = run.problem_of(track.id);
  fs::path folder = run.folder() / "work" / worker.name / track.name / track.language;
  write_file(folder / kProtocolFile, protocol_of(run));
  write_file(folder / "TASK.md", task_for(run, track));
  write_file(folder / "problem" / "reference.py", problem.definition.reference);
  for (const char* name : {"definition.json", "workload.jsonl"}) {
    write_file(folder / "problem" / name, read_text(problem.directory / name));
  }
  const Id leader = run.ledger().leader_of(track.id);
  const fs::path best = folder / "best" / std::to_string(leader);
  // Only once, since it may be edited there.
  if (leader != 0 && !fs::exists(best)) {
    for (const auto& [path, content] : files_of(run.solution_of(leader))) write_file(best / path, content);
  }
  for (const Source& document : references_for(run, track.language))
    write_file(folder / document.path, document.content);
  return folder;
}

std::map<fs::path, std::string> files_of(const Solution& solution) {
  std::map<fs::path, std::string> files = {{"solution.json", to_json(solution)}};
  for (const Source& source : solution.sources)
    files[("src" / fs::path(source.path)).lexically_normal()] = source.content;
  return files;
}

}  // namespace wd::forge
