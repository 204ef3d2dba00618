// A model or a command that steers the planner's rule. Turns never wait for it but at the start, and whenever it
// fails, the rule carries on alone.
#pragma once

#include <atomic>
#include <optional>

#include "forge/campaign/model/client.h"
#include "forge/campaign/run.h"
#include "forge/campaign/workers/agent_command.h"

namespace wd::forge {

class PlanningAgent {
 public:
  // Throws wd::Error if it could never work, as when its key is not set.
  PlanningAgent(Run& run, const PlannerConfig& config);

  // Consults it at the start, after every few outcomes, and when the workers have run out of work.
  void work(const std::stop_token& stop);

  [[nodiscard]] bool has_begun() const { return seen_ != kNothing; }
  // Whether its decisions on everything so far are in the ledger.
  [[nodiscard]] bool is_up_to_date();
  void ask_for_last_word();

 private:
  static constexpr std::int64_t kNothing = -1;

  bool is_due();
  void consult(const std::stop_token& stop);
  std::string ask_model(const std::stop_token& stop);
  std::string ask_command(const std::stop_token& stop);
  void record(const std::string& standings, const std::string& reply);

  Run& run_;
  const PlannerConfig& config_;
  std::optional<ModelClient> client_;
  std::optional<AgentCommand> command_;
  int faults_ = 0;
  std::atomic<std::int64_t> seen_ = kNothing;  // the ledger's outcomes when it was last asked
  std::atomic<bool> last_word_ = false;
  std::atomic<bool> retired_ = false;
};

}  // namespace wd::forge
