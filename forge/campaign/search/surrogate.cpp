#include "forge/campaign/search/surrogate.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>
#include <random>
#include <set>

namespace wd::forge {
namespace {

constexpr std::size_t kModelledTrials = 96;  // the fit is cubic in this
constexpr std::size_t kLeaders = 3;          // whose neighbours are all considered
constexpr std::size_t kRandomPoints = 128;
constexpr std::size_t kMaxDraws = 20'000;  // constraints may allow very few points
constexpr double kNoise = 0.03;            // as a share of the variance
constexpr double kLengthScale = 1.5;       // in whole ranges of one knob

struct Sample {
  Point point;
  double cost;
};

// Best first. A failure counts as the worst time, and a pending point as the mean: that steers a batch of proposals
// away from each other.
std::vector<Sample> samples_of(const std::vector<Trial>& trials) {
  std::vector<double> costs;
  for (const Trial& trial : trials) {
    if (trial.latency_ms > 0) costs.push_back(std::log(trial.latency_ms));
  }
  if (costs.empty()) costs.push_back(0);
  const auto count = static_cast<double>(costs.size());
  const double mean = std::accumulate(costs.begin(), costs.end(), 0.0) / count;
  const auto add_square = [&](double sum, double cost) { return sum + (cost - mean) * (cost - mean); };
  const double spread = std::max(0.01, std::sqrt(std::accumulate(costs.begin(), costs.end(), 0.0, add_square) / count));
  const double failure = (*std::ranges::max_element(costs) - mean) / spread + 1;
  std::vector<Sample> samples;
  for (const Trial& trial : trials) {
    const double unmeasured = trial.pending ? 0 : failure;
    samples.push_back({trial.point, trial.latency_ms > 0 ? (std::log(trial.latency_ms) - mean) / spread : unmeasured});
  }
  std::stable_sort(samples.begin(), samples.end(), [](const Sample& a, const Sample& b) { return a.cost < b.cost; });
  samples.resize(std::min(samples.size(), kModelledTrials));
  return samples;
}

class GaussianProcess {
 public:
  GaussianProcess(const std::vector<Knob>& knobs, const std::vector<Sample>& samples)
      : knobs_(knobs), samples_(samples) {
    // The Cholesky factor grows a row at a time, and the costs are solved against it as it does.
    for (const Sample& sample : samples) {
      std::vector<double> row = project(sample.point);
      const double diagonal = std::sqrt(1 + kNoise - dot(row, row));
      weights_.push_back((sample.cost - dot(row, weights_)) / diagonal);
      row.push_back(diagonal);
      factor_.push_back(std::move(row));
    }
  }

  [[nodiscard]] double expected_improvement(const Point& point) const {
    const std::vector<double> projection = project(point);
    const double deviation = std::sqrt(std::max(1e-9, 1 - dot(projection, projection)));
    const double z = (samples_.front().cost - dot(projection, weights_)) / deviation;
    const double density = std::exp(-z * z / 2) * std::numbers::inv_sqrtpi / std::numbers::sqrt2;
    return deviation * (z * std::erfc(-z / std::numbers::sqrt2) / 2 + density);
  }

  // Expected improvement alone would begin in the far corners, where nothing is known and kernels are usually poor.
  [[nodiscard]] double promise(const Point& point) const {
    return expected_improvement(point) * std::sqrt(covariance(point, samples_.front().point));
  }

 private:
  static double dot(const std::vector<double>& shorter, const std::vector<double>& other) {
    return std::inner_product(shorter.begin(), shorter.end(), other.begin(), 0.0);
  }

  [[nodiscard]] double covariance(const Point& a, const Point& b) const {
    double distance = 0;
    for (std::size_t i = 0; i < a.size(); ++i) {
      if (a[i] != b[i]) distance += std::abs(a[i] - b[i]) / static_cast<double>(knobs_[i].values.size() - 1);
    }
    return std::exp(-distance / kLengthScale);
  }

  // The covariances with the samples, solved against the factor.
  [[nodiscard]] std::vector<double> project(const Point& point) const {
    std::vector<double> solved;
    for (std::size_t i = 0; i < factor_.size(); ++i) {
      solved.push_back((covariance(point, samples_[i].point) - dot(solved, factor_[i])) / factor_[i][i]);
    }
    return solved;
  }

  const std::vector<Knob>& knobs_;
  const std::vector<Sample>& samples_;
  std::vector<std::vector<double>> factor_;
  std::vector<double> weights_;
};

// Gathers allowed points that have not been tried.
class Candidates {
 public:
  Candidates(const Tunable& kernel, const std::vector<Trial>& trials) : kernel_(kernel) {
    for (const Trial& trial : trials) seen_.insert(trial.point);
  }

  void offer(const Point& point) {
    if (seen_.insert(point).second && kernel_.allows(point)) points_.push_back(point);
  }

  void offer_neighbours(const Point& centre) {
    for (std::size_t knob = 0; knob < centre.size(); ++knob) {
      Point point = centre;
      for (point[knob] = 0; point[knob] < size_of(knob); ++point[knob]) offer(point);
    }
  }

  void offer_random(std::uint64_t seed) {
    std::mt19937_64 random(seed);
    Point point = kernel_.origin();
    double space = 1;
    for (std::size_t knob = 0; knob < point.size(); ++knob) space *= size_of(knob);
    const std::size_t wanted = points_.size() + kRandomPoints;
    for (std::size_t draw = 0; draw < kMaxDraws && points_.size() < wanted; ++draw) {
      if (static_cast<double>(seen_.size()) >= space) return;
      for (std::size_t knob = 0; knob < point.size(); ++knob) point[knob] = static_cast<int>(random() % size_of(knob));
      offer(point);
    }
  }

  [[nodiscard]] const std::vector<Point>& points() const { return points_; }

 private:
  [[nodiscard]] int size_of(std::size_t knob) const { return static_cast<int>(kernel_.knobs()[knob].values.size()); }

  const Tunable& kernel_;
  std::set<Point> seen_;
  std::vector<Point> points_;
};

}  // namespace

std::optional<Point> propose(const Tunable& kernel, const std::vector<Trial>& trials, std::uint64_t seed) {
  Candidates candidates(kernel, trials);
  candidates.offer(kernel.origin());
  if (!candidates.points().empty()) return kernel.origin();
  const std::vector<Sample> samples = samples_of(trials);
  for (std::size_t i = 0; i < std::min(kLeaders, samples.size()); ++i) candidates.offer_neighbours(samples[i].point);
  candidates.offer_random(seed);
  if (candidates.points().empty()) return std::nullopt;
  if (samples.empty()) return candidates.points().front();
  const GaussianProcess model(kernel.knobs(), samples);
  std::vector<double> promise;
  for (const Point& point : candidates.points()) promise.push_back(model.promise(point));
  return candidates.points()[std::ranges::max_element(promise) - promise.begin()];
}

}  // namespace wd::forge
