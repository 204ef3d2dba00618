// Summaries of repeated measurements. Each throws on an empty sample.
#pragma once

#include <span>

namespace wd::measure {

double mean(std::span<const double> values);
double geometric_mean(std::span<const double> values);
double median(std::span<const double> values);

// `fraction` is from 0 to 1. Interpolates between neighbours.
double quantile(std::span<const double> values, double fraction);

// The interquartile range over the median: a difference smaller than this is noise.
double relative_spread(std::span<const double> values);

}  // namespace wd::measure
