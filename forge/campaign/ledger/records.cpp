#include "forge/campaign/ledger/records.h"

#include "base/error.h"
#include "forge/system/text.h"

namespace wd::forge {
namespace {

constexpr std::size_t kMaxLineBytes = 200;

// A compiler's log opens with context; the line that names the error says more.
std::string gist_of(const std::string& reason) {
  const std::vector<std::string> lines = split(trim(reason), '\n');
  for (const std::string& line : lines) {
    if (contains(line, "error") || contains(line, "Error")) return line.substr(0, kMaxLineBytes);
  }
  return lines.front().substr(0, kMaxLineBytes);
}

}  // namespace

std::string RunRecord::exhausted() const {
  const auto reached = [](auto used, auto limit) { return limit > 0 && used >= limit; };
  const Amounts& limit = terms.budget;
  if (reached(spent.attempts, limit.attempts)) return fmt::format("the budget of {} attempts is spent", limit.attempts);
  if (reached(spent.seconds, limit.seconds)) return fmt::format("the budget of {:g} seconds is spent", limit.seconds);
  if (reached(spent.tokens, limit.tokens)) return fmt::format("the budget of {} tokens is spent", limit.tokens);
  return "";
}

bool Attempt::settled() const {
  return stage != stage::kQueued && stage != stage::kExported && stage != stage::kContender;
}

std::string Attempt::summary() const {
  if (stage == stage::kLost) return "not judged: " + gist_of(reason);
  if (stage == stage::kFailed) return status + ": " + gist_of(reason);
  if (status.empty()) return "pending";
  const std::string figures = fmt::format("{:.4g} ms, {:.2f}x, SOL {:.3f}", latency_ms, speedup, sol_score);
  if (stage == stage::kBest) return figures + ", new best";
  if (stage != stage::kSlower) return figures + ", to be measured again";
  return figures + (round == 1 ? ", no gain" : ", no gain when measured again");
}

}  // namespace wd::forge
