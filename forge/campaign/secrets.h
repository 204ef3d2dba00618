#pragma once

#include <string>
#include <vector>

#include "forge/campaign/config.h"
#include "forge/system/process.h"

namespace wd::forge {

// What must not be written down: the variables that a config names or that are named like a key, and the values in an
// endpoint's query and extra_body.
class Secrets {
 public:
  explicit Secrets(const std::vector<TeamConfig>& teams, Environment environment = current_environment());

  // For logs and messages, and never for source code.
  [[nodiscard]] std::string redact(std::string text) const;
  // Whether it quotes a secret that a worker was given, and that honest code would not hold by chance.
  [[nodiscard]] bool is_leaked_by(std::string_view source) const;
  [[nodiscard]] const Environment& clean_environment() const { return clean_; }

 private:
  void add(std::string_view value, std::size_t shortest_key);

  std::vector<std::string> values_;  // longest first, since one may hold another
  std::vector<std::string> keys_;
  Environment clean_;
};

}  // namespace wd::forge
