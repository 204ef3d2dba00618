// What the ledger holds. Identifiers start at 1, and 0 means none.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "forge/campaign/planner/planner.h"
#include "forge/system/files.h"

namespace wd::forge {

using Id = std::int64_t;

// The team of workers that were started by hand.
inline constexpr std::string_view kManualTeam = "manual";

inline constexpr std::string_view kPlannerName = "planner";

// As a budget, 0 is no limit.
struct Amounts {
  std::int64_t attempts = 0;
  double seconds = 0;
  std::int64_t tokens = 0;
};

// What each start of `warpforge run` sets afresh.
struct Terms {
  std::string config;
  std::string config_file;
  Amounts budget;
  Policy policy;
};

struct RunRecord {
  std::string id;
  std::string hardware;
  Amounts spent;
  Terms terms;

  // Which budget is used up, in words; empty if none is.
  [[nodiscard]] std::string exhausted() const;
};

struct ProblemRecord {
  Id id = 0;
  std::string name;  // the path under the problems folder
  std::string digest;
  std::string subset;
  std::string directory;
  std::vector<std::string> workloads;
  std::string fault;  // when enrolling: why it cannot be worked on
};

namespace track_state {
inline constexpr std::string_view kOpen = "open";
inline constexpr std::string_view kAccepted = "accepted";
inline constexpr std::string_view kUnsolved = "unsolved";
inline constexpr std::string_view kBlocked = "blocked";
}  // namespace track_state

struct Track {
  Id id = 0;
  Id problem = 0;
  std::string name;
  std::string language;  // empty for any
  bool wanted = false;   // by the present config
  std::string state;
  std::string reason;
  int attempts = 0;
  Id best = 0;
  double latency_ms = 0;
  double efficiency = 0;

  [[nodiscard]] std::string label() const { return language.empty() ? name : name + " (" + language + ")"; }
};

// What stands of a planning agent's decisions on a track.
struct Directive {
  double priority = 1;
  std::string direction;
  std::string accepted;  // why; empty unless it is
  int reopenings = 0;    // since the last new best

  [[nodiscard]] bool closes(bool solved) const { return solved && !accepted.empty(); }
};

struct Decision {
  enum class Action : std::uint8_t { kNone, kAccept, kReopen };
  Id track = 0;
  std::optional<double> priority;
  std::optional<std::string> direction;
  Action action = Action::kNone;
  std::string reason;
};

struct WorkerRecord {
  std::string name;
  std::string team;
  Id track = 0;
  Id decision = 0;
  int allowance = 0;  // of attempts in this turn; 0 for no limit
  int used = 0;
  int attempts = 0;
  std::int64_t tokens = 0;
  std::string fault;
  std::string reason;  // for this turn
};

// queued <-> exported -> (a verdict) -> contender -> queued again, in round 2 -> (a verdict) -> best
// An attempt leaves that path as failed, slower or lost.
namespace stage {
inline constexpr std::string_view kQueued = "queued";
inline constexpr std::string_view kExported = "exported";    // compiled, and waiting for an offline host
inline constexpr std::string_view kContender = "contender";  // waiting while a faster one is measured again
inline constexpr std::string_view kBest = "best";            // was the best when it was judged
inline constexpr std::string_view kSlower = "slower";
inline constexpr std::string_view kFailed = "failed";
inline constexpr std::string_view kLost = "lost";  // could not be judged, and costs no budget
}  // namespace stage

struct Attempt {
  Id id = 0;
  Id track = 0;
  std::string worker;
  std::string team;
  std::string digest;
  std::string language;
  std::string note;
  std::string family;
  std::string point;
  std::string stage;
  int round = 1;  // 2 when a new best is measured again, and 3 when its score was doubted
  int tries = 0;  // of this round, that the executor lost
  std::string status;
  std::string reason;
  double latency_ms = 0;
  double speedup = 0;
  double sol_score = 0;

  [[nodiscard]] bool settled() const;
  // One line: how it stands, and its figures or its fault.
  [[nodiscard]] std::string summary() const;
};

namespace event_kind {
inline constexpr std::string_view kAssign = "assign";
inline constexpr std::string_view kPlan = "plan";
inline constexpr std::string_view kDecline = "decline";
inline constexpr std::string_view kResult = "result";
inline constexpr std::string_view kRetry = "retry";
inline constexpr std::string_view kFault = "fault";
inline constexpr std::string_view kMiss = "no candidate";
inline constexpr std::string_view kDoubt = "doubt";
inline constexpr std::string_view kChange = "change";
inline constexpr std::string_view kStop = "stop";
// and a track's new state
}  // namespace event_kind

struct Event {
  Id id = 0;
  double seconds = 0;
  std::string kind;
  Id track = 0;
  std::string worker;
  std::string reason;
};

}  // namespace wd::forge
