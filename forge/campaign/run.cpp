#include "forge/campaign/run.h"

#include <algorithm>

#include "base/error.h"
#include "forge/campaign/search/tunable.h"
#include "forge/system/text.h"

namespace wd::forge {
namespace {

constexpr std::chrono::milliseconds kPollPeriod(200);
constexpr std::size_t kMaxNoteBytes = 500;
constexpr std::size_t kMaxNameBytes = 64;

fs::path existing(const fs::path& folder) {
  if (!Run::exists(folder)) {
    fail(ErrorKind::kBadFile, "{}: not a run's folder, since it has no {}", folder.string(), Run::kLedgerFile);
  }
  return fs::canonical(folder);
}

fs::path created(const fs::path& folder) {
  for (const char* name : {"best", "logs", "references", "slurm", "work", "PROTOCOL.md", "report.html",
                           "combined_metrics.csv", "problem_level_metrics.csv", "shipped_kernels.csv"}) {
    require(Run::exists(folder) || !fs::exists(folder / name),
            "{}: a run would overwrite its {}; choose another folder", folder.string(), name);
  }
  fs::create_directories(folder);
  return fs::canonical(folder);
}

Config stored_config(Ledger& ledger) {
  const Terms terms = ledger.run().terms;
  return parse_config(terms.config, terms.config_file);
}

}  // namespace

bool is_worker_name(const std::string& name) {
  const auto allowed = [](unsigned char c) { return std::isalnum(c) != 0 || c == '-' || c == '_'; };
  return !name.empty() && name.size() <= kMaxNameBytes && std::ranges::all_of(name, allowed);
}

Run::Run(const fs::path& folder)
    : folder_(existing(folder)),
      ledger_(folder_ / kLedgerFile),
      config_(stored_config(ledger_)),
      secrets_(config_.callers()) {}

Run::Run(const fs::path& folder, Config config)
    : folder_(created(folder)),
      ledger_(folder_ / kLedgerFile),
      config_(std::move(config)),
      secrets_(config_.callers()) {}

bool Run::exists(const fs::path& folder) { return fs::is_regular_file(folder / kLedgerFile); }

Target Run::target() const {
  const ExecutorConfig& executor = config_.executor;
  if (executor.kind == ExecutorConfig::Kind::kLocal) {
    return {resolve_device(executor.gpus.empty() ? executor.device : "cuda"), ""};
  }
  return executor.device == "cuda" ? Target{Device::kCuda, executor.arch} : Target{Device::kCpu, ""};
}

const Problem& Run::problem_of(Id track) {
  const Id id = ledger_.track(track).problem;
  const std::lock_guard lock(problems_mutex_);
  if (const auto found = problems_.find(id); found != problems_.end()) return found->second;
  const ProblemRecord record = ledger_.problem(id);
  Problem problem = load_problem(record.directory);
  require(problem.digest == record.digest, "{}: the problem has changed; `warpforge run` starts it afresh",
          record.directory);
  return problems_.emplace(id, std::move(problem)).first->second;
}

Solution Run::solution_of(Id attempt) {
  return parse_solution(ledger_.solution_json(attempt), fmt::format("the ledger's attempt {}", attempt));
}

std::map<Id, double> Run::shares() {
  const std::lock_guard lock(problems_mutex_);
  if (shares_) return *shares_;
  std::map<Id, double> shares;
  for (const Track& track : ledger_.tracks()) {
    if (track.state != track_state::kBlocked) shares[track.id] = share_of(ledger_.problem(track.problem).directory);
  }
  return shares_.emplace(std::move(shares));
}

Admission Run::submit(Submission submission) {
  const Track track = ledger_.track(submission.track);
  Solution& solution = submission.solution;
  require(track.language.empty() || track.language == solution.language(),
          "{} is held to the language {}, and this candidate is {}", track.name, track.language, solution.language());
  solution.definition = problem_of(track.id).definition.name;
  solution.author = submission.worker;
  Attempt draft;
  draft.note = secrets_.redact(submission.note.empty() ? solution.description : submission.note);
  draft.note = split(trim(draft.note), '\n').front().substr(0, kMaxNoteBytes);
  solution.description = solution.description.empty() ? draft.note : secrets_.redact(solution.description);
  const std::string json = to_json(solution);
  const auto leaks = [&](const Source& source) { return secrets_.is_leaked_by(source.content); };
  require(!secrets_.is_leaked_by(json) && std::ranges::none_of(solution.sources, leaks),
          "the candidate quotes a key or another secret of this run, so it is not stored");
  require(json.size() <= kMaxSolutionBytes, "the candidate has {} bytes, over the limit of {}", json.size(),
          kMaxSolutionBytes);
  const Tunable stored(parse_solution(json, "the candidate"));
  draft.track = track.id;
  draft.worker = submission.worker;
  draft.team = submission.team;
  draft.digest = digest_of(stored.solution());
  draft.language = solution.language();
  if (!stored.knobs().empty()) {
    draft.family = stored.family();
    draft.point = stored.describe(stored.origin());
  }
  Admission admission = ledger_.submit(draft, json);
  notify();
  return admission;
}

bool Run::is_at_rest(const Attempt& attempt) const {
  return attempt.settled() || (is_offline() && attempt.stage != stage::kQueued);
}

bool Run::wait_until(const std::function<bool()>& done, const std::stop_token& stop) {
  std::unique_lock lock(changes_mutex_);
  while (!stop.stop_requested()) {
    const std::uint64_t seen = changes_;
    lock.unlock();
    if (done()) return true;
    lock.lock();
    changed_.wait_for(lock, stop, kPollPeriod, [&] { return changes_ != seen; });
  }
  return false;
}

void Run::notify() {
  const std::lock_guard lock(changes_mutex_);
  ++changes_;
  changed_.notify_all();
}

}  // namespace wd::forge
