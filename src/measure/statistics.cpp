#include "measure/statistics.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "base/error.h"

namespace wd::measure {

double mean(std::span<const double> values) {
  require(!values.empty(), "there are no values to average");
  return std::accumulate(values.begin(), values.end(), 0.0) / static_cast<double>(values.size());
}

double geometric_mean(std::span<const double> values) {
  std::vector<double> logarithms;
  for (const double value : values) logarithms.push_back(std::log(value));
  return std::exp(mean(logarithms));
}

double quantile(std::span<const double> values, double fraction) {
  require(!values.empty(), "there are no values to rank");
  require(fraction >= 0 && fraction <= 1, "the quantile is {}; it must be from 0 to 1", fraction);
  std::vector<double> sorted(values.begin(), values.end());
  std::ranges::sort(sorted);
  const double position = fraction * static_cast<double>(sorted.size() - 1);
  const auto below = static_cast<size_t>(position);
  return std::lerp(sorted[below], sorted[std::min(below + 1, sorted.size() - 1)], position - std::floor(position));
}

double median(std::span<const double> values) { return quantile(values, 0.5); }

double relative_spread(std::span<const double> values) {
  const double range = quantile(values, 0.75) - quantile(values, 0.25);
  return range == 0 ? 0 : range / median(values);
}

}  // namespace wd::measure
