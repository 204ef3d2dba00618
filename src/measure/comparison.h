#pragma once

#include <cmath>

namespace wd::measure {

// How far a result is from its reference, gathered a value at a time. A NaN or an infinity on either side makes both
// figures NaN or infinite, so write a check as `error <= limit`.
class Comparison {
 public:
  void add(double actual, double expected) {
    error_squares_ += (actual - expected) * (actual - expected);
    actual_squares_ += actual * actual;
    expected_squares_ += expected * expected;
    products_ += actual * expected;
  }

  // |actual - expected| / |expected|
  [[nodiscard]] double relative_l2() const { return exact() ? 0 : std::sqrt(error_squares_ / expected_squares_); }
  [[nodiscard]] double cosine() const {
    return exact() ? 1 : products_ / (std::sqrt(actual_squares_) * std::sqrt(expected_squares_));
  }

 private:
  [[nodiscard]] bool exact() const { return error_squares_ == 0; }

  double error_squares_ = 0;
  double actual_squares_ = 0;
  double expected_squares_ = 0;
  double products_ = 0;
};

}  // namespace wd::measure
