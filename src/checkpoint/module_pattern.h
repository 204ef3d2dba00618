// The ways in which quantisation configs pick modules by name.
#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "checkpoint/config.h"

namespace wd::checkpoint {

// Patterns, each with the number of the rule that it selects.
class ModulePatterns {
 public:
  // After "re:", a regular expression that the name must start with. Otherwise a run of whole parts of the name, with
  // shell wildcards. `source` is blamed for a pattern that is not valid.
  void add(const std::string& pattern, const Config& source, size_t rule = 0);
  void add_list(const Config& list, size_t rule = 0);

  // The lowest rule that any of the names selects.
  [[nodiscard]] std::optional<size_t> match(std::span<const std::string> names) const;

 private:
  std::map<std::string, size_t, std::less<>> runs_;  // looked up, since a config may list every expert's modules
  std::vector<std::pair<std::function<bool(const std::string&)>, size_t>> tests_;
};

}  // namespace wd::checkpoint
