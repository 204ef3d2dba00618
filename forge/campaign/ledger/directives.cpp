// A planning agent's decisions, and what stands of them.
#include "base/error.h"
#include "forge/campaign/ledger/ledger.h"
#include "forge/system/text.h"

namespace wd::forge {

std::map<Id, Directive> Ledger::directives() {
  std::map<Id, Directive> found;
  database_.reading([&] {
    if (version() < 2) return;
    database_.query("SELECT track, priority, direction, accepted, reopenings FROM directives", {}, [&](Row row) {
      Id track_id = 0;
      Directive directive;
      row.read(track_id, directive.priority, directive.direction, directive.accepted, directive.reopenings);
      found[track_id] = std::move(directive);
    });
  });
  return found;
}

Directive Ledger::directive(Id track_id) {
  Directive directive;
  database_.reading([&] {
    if (version() < 2) return;
    database_.query(
        "SELECT priority, direction, accepted, reopenings FROM directives WHERE track = ?", {track_id},
        [&](Row row) { row.read(directive.priority, directive.direction, directive.accepted, directive.reopenings); });
  });
  return directive;
}

void Ledger::store(Id track_id, const Directive& directive) {
  database_.query("INSERT OR REPLACE INTO directives VALUES (?, ?, ?, ?, ?)",
                  {track_id, directive.priority, directive.direction, directive.accepted, directive.reopenings});
}

void Ledger::decide(const Decision& decision) {
  database_.writing([&] {
    const Track current = track(decision.track);
    require(current.state != track_state::kBlocked, "it is blocked");
    Directive ordered = directive(current.id);
    ordered.priority = decision.priority.value_or(ordered.priority);
    ordered.direction = decision.direction.value_or(ordered.direction);
    std::vector<std::string> parts;
    if (decision.priority) parts.push_back(fmt::format("priority {:g}", ordered.priority));
    if (decision.direction) parts.push_back(fmt::format("direction \"{}\"", ordered.direction));
    if (decision.action == Decision::Action::kAccept) {
      require(current.best != 0, "no kernel has passed, so there is nothing to accept");
      ordered.accepted = decision.reason;
      parts.emplace_back("accept");
    } else if (decision.action == Decision::Action::kReopen) {
      require(current.state != track_state::kOpen, "it is open already");
      // Or a run with no budget might never end.
      require(++ordered.reopenings <= kMaxReopenings, "it was reopened {} times with no new best", kMaxReopenings);
      ordered.accepted.clear();
      database_.query("UPDATE efforts SET since_gain = 0, declined = '' WHERE track = ?", {current.id});
      parts.emplace_back("reopen");
    }
    require(!parts.empty(), "it has no priority, direction or action");
    store(current.id, ordered);
    log(event_kind::kPlan, current.id, std::string(kPlannerName), join(parts, ", ") + ": " + decision.reason);
    review(current.id);
  });
}

std::int64_t Ledger::outcomes() {
  std::int64_t count = 0;
  database_.reading([&] { count = database_.value<std::int64_t>("SELECT sum(judged) FROM efforts"); });
  return count;
}

}  // namespace wd::forge
