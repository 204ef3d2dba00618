// Decides whether one output is right, over all the calls on one workload.
#pragma once

#include <span>
#include <vector>

#include "forge/judge/arena.h"
#include "forge/judge/verdict.h"
#include "measure/comparison.h"

namespace wd::forge {

struct Element {
  double position = 0;
  double got = 0;
  double want = 0;
};

// All of an output's elements; or some drawn at random, and apart from them the worst of the whole output.
struct Sample {
  std::vector<Element> drawn;
  std::vector<Element> worst;
};

// Limits on error that go by the output's own size, so that small values cannot hide under an absolute tolerance.
struct Limits {
  double relative_l2 = 0;
  double outlier = 0;      // for one element, in units of the output's RMS plus the element's own size
  bool continuous = true;  // if not, rounding may flip a choice, and one element may be far off
};

// `calibration` holds the reference against the same function in float64, or is null where that cannot be run.
Limits limits_for(const Tensor& output, const Problem& problem, const Tolerance& tolerance, const Sample* calibration,
                  bool continuous);

class Checker {
 public:
  Checker(Tensor output, const Tolerance& tolerance, const Limits& limits);

  // Each throws a Refusal. check allows for the noise of one call's sample; finish is exact, over all of them.
  void check(const Sample& sample);
  void finish() const;

  void add_to(Correctness& correctness) const;

 private:
  struct Tally {
    double elements = 0;
    double mismatches = 0;
    measure::Comparison matched;
  };

  void check_finite(const Element& element, const Sample& sample);
  void check_outlier(const Element& element, double rms, double largest) const;
  void check_ratio(const Tally& tally, bool allow_for_noise) const;
  void check_precision(const Tally& tally, bool allow_for_noise) const;
  [[nodiscard]] bool matches(const Element& element) const;
  [[nodiscard]] std::string describe(const Element& element) const;
  [[noreturn]] void refuse(const std::string& why) const;

  Tensor output_;
  Tolerance tolerance_;
  Limits limits_;
  Tally total_;
  Element worst_;
  Correctness correctness_;
  measure::Comparison overall_;
  int calls_ = 0;
};

}  // namespace wd::forge
