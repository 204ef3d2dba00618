// Keeps measurements away from other programs' load.
#pragma once

#include <functional>
#include <string>

#include "forge/judge/judge.h"

namespace wd::forge {

class QuietSpells {
 public:
  // `look` says what else is using the device, or nothing. The judge's own processes must be at rest.
  QuietSpells(const JudgeOptions& options, std::function<std::string()> look);

  // Waits until the device is idle, and calls `measure`. Returns whether it was still idle afterwards: if not, what
  // was measured must be dropped. Throws BusyHost once the waits and the dropped work outlast the options' patience.
  bool attempt(const std::function<void()>& measure);

 private:
  void lose(double seconds, const std::string& cause);

  const JudgeOptions& options_;
  std::function<std::string()> look_;
  bool quiet_ = false;  // at the last look
  bool told_ = false;
  double lost_seconds_ = 0;
};

// For `look`, on the CPU.
std::string load_on_cores();

}  // namespace wd::forge
