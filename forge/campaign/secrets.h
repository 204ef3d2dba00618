#pragma once

#include <string>
#include <vector>

#include "forge/system/process.h"

namespace wd::forge {

// The keys in this process's environment: the variables that a config names, and those named like a key.
class Secrets {
 public:
  explicit Secrets(const std::vector<std::string>& variables, Environment environment = current_environment());

  [[nodiscard]] std::string redact(std::string text) const;
  [[nodiscard]] const Environment& clean_environment() const { return clean_; }

 private:
  std::vector<std::string> values_;  // longest first, since one may hold another
  Environment clean_;
};

std::string replace_all(std::string text, std::string_view from, std::string_view to);

}  // namespace wd::forge
