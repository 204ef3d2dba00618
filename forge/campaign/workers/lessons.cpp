#include "forge/campaign/workers/lessons.h"

#include <algorithm>
#include <list>
#include <set>

#include "base/error.h"
#include "forge/problem/json.h"
#include "forge/system/text.h"

namespace wd::forge {
namespace {

constexpr double kLeastSimilarity = 0.3;
constexpr std::size_t kListedProblems = 3;
constexpr std::size_t kListedAttempts = 4;  // of each outcome

using Words = std::set<std::string>;

bool in_name(unsigned char c) { return std::isalnum(c) != 0 || c == '_'; }

// The names that a reference calls, but for its own and those that any reference might.
Words calls_in(const std::string& source) {
  Words calls;
  Words plain = {"super",   "__init__", "to",        "float", "half",  "bfloat16",        "contiguous", "view",
                 "reshape", "size",     "len",       "range", "int",   "no_grad",         "device",     "eval",
                 "rand",    "randn",    "Parameter", "ones",  "zeros", "functional_call", "return",     "attrgetter"};
  for (std::size_t start = 0, end = 0; start < source.size(); start = end + 1) {
    for (end = start; end < source.size() && in_name(source[end]);) ++end;
    if (end == start || end == source.size() || source[end] != '(') continue;
    const std::string_view before = std::string_view(source).substr(0, start);
    (before.ends_with("def ") || before.ends_with("class ") ? plain : calls).insert(source.substr(start, end - start));
  }
  if (contains(source, " @ ")) calls.insert("matmul");
  std::erase_if(calls, [&](const std::string& name) { return plain.contains(name); });
  return calls;
}

struct Traits {
  Words name;
  Words calls;  // none if the problem's folder has gone, as an earlier run's may
};

Traits traits_of(const ProblemRecord& problem) {
  std::string name = fs::path(problem.name).filename();
  for (char& c : name) c = std::isalpha(static_cast<unsigned char>(c)) != 0 ? static_cast<char>(std::tolower(c)) : ' ';
  const std::vector<std::string> words = split(name, ' ');
  Traits traits = {{words.begin(), words.end()}, {}};
  traits.name.erase("");
  const fs::path file = fs::path(problem.directory) / "definition.json";
  try {
    traits.calls = calls_in(Field::parse(read_text(file), file)["reference"].text());
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the name is left to go by
  }
  return traits;
}

// Jaccard's index.
double overlap(const Words& first, const Words& second) {
  const auto shared = std::ranges::count_if(first, [&](const std::string& word) { return second.contains(word); });
  return shared == 0
             ? 0
             : static_cast<double>(shared) / static_cast<double>(std::ssize(first) + std::ssize(second) - shared);
}

double similarity(const Traits& first, const Traits& second) {
  const double by_name = overlap(first.name, second.name);
  if (first.calls.empty() || second.calls.empty()) return by_name;
  return 0.75 * overlap(first.calls, second.calls) + 0.25 * by_name;
}

struct Relative {
  Ledger* ledger;
  Track track;
  std::string origin;
  double similarity;
};

// The newest first, and each idea once. Winners go by their speed, since verdicts come back in any order.
std::string listed(std::vector<Attempt> attempts, std::string_view outcome, std::string_view heading) {
  std::ranges::reverse(attempts);
  if (outcome == stage::kBest) std::ranges::stable_sort(attempts, std::less<>(), &Attempt::latency_ms);
  std::string text;
  Words seen;
  for (const Attempt& attempt : attempts) {
    if (seen.size() == kListedAttempts) break;
    if (attempt.stage != outcome || !seen.insert(attempt.note).second) continue;
    text +=
        fmt::format("- {}: {} -> {}\n", heading, attempt.note.empty() ? "(no note)" : attempt.note, attempt.summary());
  }
  return text;
}

Lesson lesson_of(const Relative& relative) {
  const auto& [ledger, track, origin, similarity] = relative;
  const std::vector<Attempt> attempts = ledger->attempts_of(track.id);
  const std::string hardware = ledger->run().hardware;
  Lesson lesson;
  lesson.account = fmt::format("### {}, in {}{}\n\n{}{}{}", track.label(), origin,
                               hardware.empty() ? "" : ", on " + hardware, listed(attempts, stage::kBest, "won"),
                               listed(attempts, stage::kSlower, "no gain"), listed(attempts, stage::kFailed, "failed"));
  if (track.best != 0) lesson.winner = parse_solution(ledger->solution_json(track.best), origin);
  return lesson;
}

}  // namespace

void check_earlier_runs(const Run& run) {
  for (const fs::path& folder : run.config().lessons) {
    require(Run::exists(folder), "{}: the config names it under \"lessons\", but it is not a run's folder",
            folder.string());
    Ledger(folder / Run::kLedgerFile).require_whole();
  }
}

std::vector<Lesson> lessons_for(Run& run, const Track& track) {
  const Traits own = traits_of(run.ledger().problem(track.problem));
  std::vector<Relative> relatives;
  const auto search = [&](Ledger& ledger, const std::string& origin, Id except) {
    for (const Track& other : ledger.tracks()) {
      const bool judged = other.best != 0 || ledger.has_failures(other.id);
      if (other.id == except || !judged) continue;
      const Traits traits = traits_of(ledger.problem(other.problem));
      const double likeness = similarity(own, traits);
      // The name is enough, since one reference may call a function that the other spells out.
      if (std::max(likeness, overlap(own.name, traits.name)) < kLeastSimilarity) continue;
      relatives.push_back({&ledger, other, origin, likeness});
    }
  };
  search(run.ledger(), "this run", track.id);
  std::list<Ledger> earlier;
  for (const fs::path& folder : run.config().lessons) {
    // One that was deleted since the run began must not stop it.
    if (!Run::exists(folder) || fs::equivalent(folder, run.folder())) continue;
    search(earlier.emplace_back(folder / Run::kLedgerFile),
           "the earlier run " + fs::canonical(folder).filename().string(), 0);
  }
  std::ranges::stable_sort(relatives, std::greater<>(), &Relative::similarity);
  std::vector<Lesson> lessons;
  for (std::size_t i = 0; i < std::min(relatives.size(), kListedProblems); ++i)
    lessons.push_back(lesson_of(relatives[i]));
  return lessons;
}

}  // namespace wd::forge
