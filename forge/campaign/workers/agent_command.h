// How an agent's command is started, as a worker or as the planner.
#pragma once

#include <string>

#include "forge/campaign/run.h"

namespace wd::forge {

class AgentCommand {
 public:
  // Throws wd::Error if its program or one of its variables is missing.
  explicit AgentCommand(TeamConfig team);

  // In the folder, with a short environment, a deadline, and the prompt on standard input and in PROMPT.md.
  [[nodiscard]] ProcessSpec spec(const Run& run, const fs::path& folder, const std::string& prompt) const;

 private:
  TeamConfig team_;
  Environment environment_;
};

}  // namespace wd::forge
