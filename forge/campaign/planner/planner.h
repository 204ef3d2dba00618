// Where effort goes next, and when a problem is finished: pure functions of what the ledger holds.
//
// A track is one problem in one language. A team is the workers of one entry in the config. Each team's record on a
// track is kept apart, so that a quick search that has stalled does not close a problem to a slow model.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>

namespace wd::forge {

struct Policy {
  double near_bound = 0.9;  // accept at this share of the speed of light
  int patience = 12;        // a team leaves a track after this many attempts without a new best
  double min_gain = 0.01;   // a new best must be this much faster
  int min_attempts = 3;     // every track gets this many before any is favoured
  int max_pending = 8;      // a team's attempts on one track that await a verdict
};

// One team's record on one track.
struct Effort {
  int judged = 0;
  int pending = 0;
  int since_gain = 0;
  double recent_gain = 0;  // a moving average of the share of the headroom that an attempt closed
};

struct Standing {
  std::int64_t track = 0;
  bool solved = false;
  double efficiency = 0;  // the bound over the best time
  int active = 0;         // workers on it now, of any team
  Effort effort;
  double share = 1;  // of its model's time
  // From a planning agent:
  double priority = 1;
  bool accepted = false;
  bool reopened = false;  // so it stays open near its bound
};

struct Choice {
  std::int64_t track = 0;
  std::string reason;
};

// The track with the largest expected gain, if any is open to this team.
std::optional<Choice> choose(std::span<const Standing> standings, const Policy& policy);

bool is_near_bound(double efficiency, const Policy& policy);
bool has_stalled(const Effort& effort, const Policy& policy);
// `best_ms` is 0 while there is none.
bool beats(double latency_ms, double best_ms, const Policy& policy);

// The record after one more verdict. `gain` is 0 unless it brought a new best.
Effort after_attempt(Effort effort, double gain);
// The share of a track's headroom that a new best closes; above 0.
double gain_of(double latency_ms, double best_ms, double best_efficiency);

}  // namespace wd::forge
