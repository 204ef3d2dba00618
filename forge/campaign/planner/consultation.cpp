#include "forge/campaign/planner/consultation.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <set>
#include <span>
#include <sstream>

#include "base/error.h"
#include "forge/problem/json.h"
#include "forge/system/text.h"

namespace wd::forge {
namespace {

constexpr std::size_t kReferenceBytes = 300;  // for each step of detail
constexpr std::size_t kMaxDirectionBytes = 4000;
constexpr std::size_t kMaxReasonBytes = 500;
constexpr double kLeastPriority = 0.01;
constexpr double kMostPriority = 100;

std::vector<Track> workable_tracks(Ledger& ledger) {
  std::vector<Track> tracks = ledger.tracks();
  std::erase_if(tracks, [](const Track& track) { return !track.wanted || track.state == track_state::kBlocked; });
  return tracks;
}

Json standing_of(Run& run, const Track& track, double share, std::size_t detail) {
  Ledger& ledger = run.ledger();
  const Attempt best = track.best != 0 ? ledger.attempt(track.best) : Attempt{};
  const Directive directive = ledger.directive(track.id);
  Json standing = {{"problem", track.label()},       {"state", track.state},
                   {"reason", track.reason},         {"share", share},
                   {"attempts", track.attempts},     {"speedup", best.speedup},
                   {"sol_score", best.sol_score},    {"share_of_bound", track.efficiency},
                   {"priority", directive.priority}, {"direction", directive.direction}};
  if (detail == 0) return standing;
  standing["reference"] = shorten(run.problem_of(track.id).definition.reference, detail * kReferenceBytes);
  standing["best"] = best.note;
  standing["latest"] = Json::array();
  const std::vector<Attempt> attempts = ledger.attempts_of(track.id);
  for (const Attempt& attempt : std::span(attempts).last(std::min(detail, attempts.size()))) {
    standing["latest"].push_back({{"note", attempt.note}, {"outcome", attempt.summary()}});
  }
  return standing;
}

// The last object that has the key, wherever prose or a fence puts it.
Field plan_in(const std::string& reply) {
  const std::size_t key = reply.rfind("\"decisions\"");
  const std::size_t start = key == std::string::npos ? key : reply.rfind('{', key);
  require(start != std::string::npos, "its reply has no {{\"decisions\": [...]}}: {}",
          shorten(trim(reply), kMaxReasonBytes));
  std::istringstream rest(reply.substr(start));
  try {
    Json object;
    rest >> object;  // which stops at the closing brace
  } catch (const Json::exception& error) {
    fail(ErrorKind::kBadFile, "its reply is not JSON: {}", shorten(error.what(), kMaxReasonBytes));
  }
  return Field::parse(reply.substr(start, static_cast<std::size_t>(rest.tellg())), "its reply");
}

Decision read_decision(const Field& field, Id track) {
  static const std::set<std::string> known = {"problem", "priority", "direction", "action", "reason"};
  for (const Field& member : field.members()) {
    if (!known.contains(member.key())) member.reject("unknown field");
  }
  Decision decision;
  decision.track = track;
  decision.reason = shorten(field["reason"].name(), kMaxReasonBytes);
  if (const Field priority = field["priority"]) {
    decision.priority = priority.number();
    if (priority.number() < kLeastPriority || priority.number() > kMostPriority) {
      priority.reject(fmt::format("expected a number from {} to {}", kLeastPriority, kMostPriority));
    }
  }
  if (const Field direction = field["direction"]) decision.direction = shorten(direction.text(), kMaxDirectionBytes);
  if (const Field action = field["action"]) {
    if (action.text() != "accept" && action.text() != "reopen") action.reject("expected accept or reopen");
    decision.action = action.text() == "accept" ? Decision::Action::kAccept : Decision::Action::kReopen;
  }
  return decision;
}

}  // namespace

std::string standings_for_planner(Run& run, std::size_t detail) {
  const RunRecord record = run.ledger().run();
  const auto amounts = [](const Amounts& given) {
    return Json{{"attempts", given.attempts}, {"seconds", given.seconds}, {"tokens", given.tokens}};
  };
  Json standings = {{"hardware", record.hardware},
                    {"spent", amounts(record.spent)},
                    {"budget_or_0_for_none", amounts(record.terms.budget)},
                    {"problems", Json::array()}};
  std::map<Id, double> shares = run.shares();
  for (const Track& track : workable_tracks(run.ledger())) {
    standings["problems"].push_back(standing_of(run, track, shares.emplace(track.id, 1).first->second, detail));
  }
  return dump(standings) + "\n";
}

void follow_plan(Run& run, const std::string& reply) {
  Ledger& ledger = run.ledger();
  const std::string planner(kPlannerName);
  const std::vector<Field> decisions = plan_in(run.secrets().redact(reply))["decisions"].items();
  const std::vector<Track> tracks = workable_tracks(ledger);
  if (decisions.empty()) ledger.log(event_kind::kPlan, 0, planner, "no change");
  for (const Field& field : decisions) {
    Id track = 0;
    try {
      const auto named = std::ranges::find(tracks, field["problem"].text(), &Track::label);
      require(named != tracks.end(), "the standings have no problem named {}", field["problem"].json());
      track = named->id;
      ledger.decide(read_decision(field, track));
    } catch (const Error& error) {
      ledger.log(event_kind::kPlan, track, planner, "refused: " + shorten(error.what(), kMaxReasonBytes));
    }
  }
}

}  // namespace wd::forge
