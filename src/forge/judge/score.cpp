#include "forge/judge/verdict.h"

namespace wd::forge {

double sol_score(double latency, double baseline, double bound) {
  if (latency <= bound) return 1;
  if (baseline <= bound) return 0;
  return (baseline - bound) / ((latency - bound) + (baseline - bound));
}

}  // namespace wd::forge
