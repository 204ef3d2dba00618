// The ways in which quantisation configs pick modules by name.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/config.h"

namespace wd::checkpoint {

class ModulePatterns {
 public:
  // After "re:", a regular expression that the name must start with. Otherwise a run of whole parts of the name, with
  // shell wildcards. `source` is blamed for a pattern that is not valid.
  void add(const std::string& pattern, const Config& source);
  void add_list(const Config& list);

  [[nodiscard]] bool match_any(std::span<const std::string> names) const;

 private:
  std::vector<std::string> runs_;
  std::vector<std::function<bool(const std::string&)>> tests_;
};

}  // namespace wd::checkpoint
