#pragma once

#include <optional>
#include <string>

#include "forge/judge/device.h"
#include "forge/problem/problem.h"

namespace wd::forge {

struct Proposal {
  Solution solution;
  std::string note;
};

// The candidate in a model's reply: its last fenced block that defines `run`, or failing that its longest.
// Nothing if no block is closed. Throws wd::Error if the block is a malformed solution.json.
std::optional<Proposal> extract_proposal(const std::string& reply, const Definition& definition, Device device);

}  // namespace wd::forge
