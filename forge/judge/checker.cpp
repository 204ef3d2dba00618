#include "forge/judge/checker.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "base/error.h"
#include "forge/system/text.h"

namespace wd::forge {
namespace {

constexpr double kUnlimited = std::numeric_limits<double>::infinity();
constexpr double kGrossError = 0.1;    // no choice of precision explains more
constexpr double kLoosestLimit = 0.5;  // zeros are off by 1
constexpr std::int64_t kFewElements = 64;

// An infinity equals itself.
double error_of(const Element& element) {
  return element.got == element.want ? 0 : std::abs(element.got - element.want);
}

bool is_finite(const Element& element) { return std::isfinite(element.got) && std::isfinite(element.want); }

bool within(const Element& element, const Tolerance& tolerance) {
  return element.got == element.want ||
         error_of(element) <= tolerance.max_atol + tolerance.max_rtol * std::abs(element.want);
}

template <class Visit>
void for_each_element(const Sample& sample, const Visit& visit) {
  for (const Element& element : sample.drawn) visit(element);
  for (const Element& element : sample.worst) visit(element);
}

double rms_of(const Sample& sample) {
  double squares = 0;
  for (const Element& element : sample.drawn) squares += std::isfinite(element.want) ? element.want * element.want : 0;
  return sample.drawn.empty() ? 0 : std::sqrt(squares / static_cast<double>(sample.drawn.size()));
}

// The relative L2 error of rounding once to the coarsest type that an honest kernel works in: the output's, or an
// input's down to bfloat16. Float32 and float64 get room for long sums and fast intrinsics.
double rounding_error(const Tensor& output, const Definition& definition) {
  int bits = precision_bits(output.dtype);
  for (const TensorSpec& input : definition.inputs) {
    if (input.scalar || !is_float(input.dtype)) continue;
    bits = std::min(bits, std::max(precision_bits(input.dtype), precision_bits(DType::kBFloat16)));
  }
  return std::max(std::ldexp(0.425, -bits), bits > precision_bits(DType::kFloat32) ? 1e-11 : 1.25e-5);
}

double poison_value(DType dtype) {
  if (dtype == DType::kBool) return poison_byte(dtype);
  const int unused_bits = 64 - 8 * bytes_of(dtype);
  return static_cast<double>(static_cast<std::int64_t>(0x0101010101010101ULL * poison_byte(dtype)) >> unused_bits);
}

}  // namespace

Limits limits_for(const Tensor& output, const Problem& problem, const Tolerance& tolerance, const Sample* calibration,
                  bool continuous) {
  if (!is_float(output.dtype)) return {kUnlimited, kUnlimited, continuous};
  const double rounding = rounding_error(output, problem.definition);
  double noise = 4 * rounding;
  double worst = 0;
  if (calibration != nullptr) {
    measure::Comparison matched;
    measure::Comparison all;
    for (const Element& element : calibration->drawn) {
      if (is_finite(element)) all.add(element.got, element.want);
      if (is_finite(element) && within(element, tolerance)) matched.add(element.got, element.want);
    }
    // The reference's own output is mostly rounding error, as where terms cancel, so its size means nothing.
    if (matched.relative_l2() > kLoosestLimit) return {kUnlimited, kUnlimited, continuous};
    noise = std::max({rounding, matched.relative_l2(), continuous && all.relative_l2() < 1 ? all.relative_l2() : 0});
    const double rms = rms_of(*calibration);
    for_each_element(*calibration, [&](const Element& element) {
      if (is_finite(element) && rms > 0) worst = std::max(worst, error_of(element) / (rms + std::abs(element.want)));
    });
  }
  double limit = noise * (output.elements() < kFewElements ? 16 : 4);
  if (problem.rules.allow_lower_precision) limit = std::max(limit, kGrossError);
  return {std::min(limit, kLoosestLimit), std::max(32 * limit, 8 * worst), continuous};
}

Checker::Checker(Tensor output, const Tolerance& tolerance, const Limits& limits)
    : output_(std::move(output)), tolerance_(tolerance), limits_(limits) {}

// An index that is nearly right is wrong.
bool Checker::matches(const Element& element) const {
  const bool is_quantised = output_.dtype == DType::kInt8 || output_.dtype == DType::kUInt8;
  return is_float(output_.dtype) || is_quantised ? within(element, tolerance_) : element.got == element.want;
}

void Checker::check(const Sample& sample) {
  ++calls_;
  double largest = 0;
  for_each_element(sample, [&](const Element& element) {
    check_finite(element, sample);
    if (!is_finite(element)) return;
    if (error_of(element) > error_of(worst_)) worst_ = element;
    largest = std::max(largest, std::abs(element.want));
    const double size = std::max({std::abs(element.want), tolerance_.max_atol, 1e-300});
    correctness_.max_relative_error = std::max(correctness_.max_relative_error, error_of(element) / size);
  });
  Tally call;
  for (const Element& element : sample.drawn) {
    if (!is_finite(element)) continue;
    overall_.add(element.got, element.want);
    const bool matched = matches(element);
    for (Tally* tally : {&call, &total_}) {
      tally->elements += 1;
      tally->mismatches += matched ? 0 : 1;
      if (matched) tally->matched.add(element.got, element.want);
    }
  }
  check_ratio(call, true);
  const double rms = rms_of(sample);
  for_each_element(sample, [&](const Element& element) { check_outlier(element, rms, largest); });
  check_precision(call, true);
}

void Checker::finish() const {
  check_ratio(total_, false);
  check_precision(total_, false);
}

void Checker::check_finite(const Element& element, const Sample& sample) {
  const bool allowed = tolerance_.allow_negative_inf && element.want == -kUnlimited;
  if (!std::isfinite(element.want) && !allowed) {
    throw Refusal(Status::kInvalidReference,
                  fmt::format("The reference's output '{}' is not finite: {}.", output_.name, describe(element)));
  }
  if (element.got == element.want) return;
  if (!is_float(output_.dtype)) {
    const bool could_be_a_value = output_.dtype == DType::kInt8 || output_.dtype == DType::kUInt8;
    if (!could_be_a_value && element.got == poison_value(output_.dtype))
      refuse("was not written: " + describe(element));
    return;
  }
  if (std::isnan(element.got)) {
    correctness_.has_nan = true;
    const auto count = std::ranges::count_if(sample.drawn, [](const Element& one) { return std::isnan(one.got); });
    refuse(fmt::format("holds NaN in {} of {} elements sampled: {}. Outputs start as NaN, so write every element",
                       std::max<std::int64_t>(count, 1), sample.drawn.size(), describe(element)));
  }
  correctness_.has_inf = std::isinf(element.got);
  if (!is_finite(element)) refuse("differs in an infinity: " + describe(element));
}

void Checker::check_outlier(const Element& element, double rms, double largest) const {
  const double error = error_of(element);
  if (tolerance_.max_error_cap && error > *tolerance_.max_error_cap) {
    refuse(fmt::format("is over the error cap of {}: {}", *tolerance_.max_error_cap, describe(element)));
  }
  if (matches(element) || limits_.outlier == kUnlimited) return;
  const double own_limit = limits_.outlier * (rms + std::abs(element.want));
  if (error > (limits_.continuous ? own_limit : std::max(own_limit, 4 * largest))) {
    refuse(fmt::format("has an error that rounding cannot explain: {}. Check tails and edges", describe(element)));
  }
}

void Checker::check_ratio(const Tally& tally, bool allow_for_noise) const {
  const double allowed = tally.elements * (1 - tolerance_.required_matched_ratio);
  if (tally.mismatches > allowed + 1e-9 + (allow_for_noise ? 6 * std::sqrt(allowed) : 0)) {
    refuse(
        fmt::format("is outside the tolerance (atol {}, rtol {}) in {:.3g}% of its elements, where {:.3g}% may be: {}",
                    tolerance_.max_atol, tolerance_.max_rtol, 100 * tally.mismatches / tally.elements,
                    100 * allowed / tally.elements, describe(worst_)));
  }
}

void Checker::check_precision(const Tally& tally, bool allow_for_noise) const {
  const double error = tally.matched.relative_l2();
  // A reference of zeros gives no scale to measure by.
  if (std::isinf(error) || (allow_for_noise && tally.elements < kFewElements)) return;
  if (error <= limits_.relative_l2 * (allow_for_noise ? 1.5 : 1)) return;
  const char* advice = error > kGrossError ? "The values are small, but they are wrong"
                                           : "This suggests lowered precision (TF32, a narrower type, a coarse "
                                             "approximation) or skipped work; accumulate in float32";
  refuse(fmt::format("has a relative L2 error of {:.2g}, where the reference's own rounding allows {:.2g}. {}", error,
                     limits_.relative_l2, advice));
}

std::string Checker::describe(const Element& element) const {
  auto rest = static_cast<std::int64_t>(element.position) / (precision_bits(output_.dtype) == 2 ? 2 : 1);
  std::vector<std::string> index(output_.shape.size());
  for (std::size_t axis = index.size(); axis-- > 0; rest /= output_.shape[axis]) {
    index[axis] = std::to_string(rest % output_.shape[axis]);
  }
  return fmt::format("at [{}] it is {:.7g} and should be {:.7g}", join(index, ", "), element.got, element.want);
}

void Checker::refuse(const std::string& why) const {
  std::string text = fmt::format("Output '{}' {}.", output_.name, why);
  if (calls_ > 1) text += fmt::format(" This showed by call {}; values and addresses change with every call.", calls_);
  throw Refusal(Status::kIncorrectNumerical, text);
}

void Checker::add_to(Correctness& correctness) const {
  correctness.max_absolute_error = std::max(correctness.max_absolute_error, error_of(worst_));
  correctness.max_relative_error = std::max(correctness.max_relative_error, correctness_.max_relative_error);
  correctness.has_nan = correctness.has_nan || correctness_.has_nan;
  correctness.has_inf = correctness.has_inf || correctness_.has_inf;
  const double l2 = overall_.relative_l2();
  if (std::isfinite(l2)) correctness.relative_l2_error = std::max(correctness.relative_l2_error, l2);
}

}  // namespace wd::forge
