// A run in words, for `warpforge status` and for live progress.
#pragma once

#include <cstdio>
#include <string>

#include "forge/campaign/report/summary.h"

namespace wd::forge {

std::string describe_time(double seconds);
std::string describe_spending(const RunRecord& run);
std::string describe_totals(const Totals& totals);
std::string describe_event(Ledger& ledger, const Event& event);

// A row for each track and each worker, and the totals.
std::string status_table(Ledger& ledger, const Summary& summary);
std::string status_json(Ledger& ledger, const Summary& summary, bool live);

// Prints each event but assignments as it happens. On a terminal, a line of totals stays under them.
class Progress {
 public:
  Progress(Ledger& ledger, std::FILE* out);
  void update();
  void finish();

 private:
  void print_events();

  Ledger& ledger_;
  std::FILE* out_;
  bool on_terminal_;
  Id printed_;
  std::string totals_;
};

}  // namespace wd::forge
