#include "forge/judge/quiet.h"

#include "forge/system/channel.h"
#include "forge/system/load.h"

namespace wd::forge {

QuietSpells::QuietSpells(const JudgeOptions& options, std::function<std::string()> look)
    : options_(options), look_(std::move(look)) {}

bool QuietSpells::attempt(const std::function<void()>& measure) {
  if (options_.ignore_load) {
    measure();
    return true;
  }
  while (true) {
    const Clock::time_point start = Clock::now();
    const bool measures = quiet_;
    if (measures) measure();
    const std::string cause = look_();
    quiet_ = cause.empty();
    if (!quiet_) lose(seconds_since(start), cause);
    if (measures) return quiet_;
  }
}

void QuietSpells::lose(double seconds, const std::string& cause) {
  constexpr double kWorthTellingSeconds = 3;
  require(!options_.stop.stop_requested(), "interrupted");
  lost_seconds_ += seconds;
  if (lost_seconds_ > options_.wait_seconds) {
    throw BusyHost(fmt::format("nothing could be timed in {:g} s, since {}. Try again when the host is idle",
                               options_.wait_seconds, cause));
  }
  if (lost_seconds_ > kWorthTellingSeconds && !std::exchange(told_, true) && options_.on_wait) {
    options_.on_wait(fmt::format("{}; waiting up to {:g} s", cause, options_.wait_seconds));
  }
}

std::string load_on_cores() {
  const std::optional<double> busy = busy_cores();
  return busy ? fmt::format("other programs keep {:.1f} cores busy", *busy) : "";
}

}  // namespace wd::forge
