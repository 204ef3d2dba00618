#include "forge/campaign/report/plot.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"

namespace wd::forge {
namespace {

constexpr double kHeight = 230;
constexpr double kLeft = 52;
constexpr double kRight = 18;
constexpr double kTop = 12;
constexpr double kFloor = 182;  // failures are marked just under it
constexpr double kTicks = 6;

// The least of 1, 2, 5, 10, 20 and so on, at any power of ten, that is at least `least`.
double round_step(double least) {
  const double decade = std::pow(10, std::floor(std::log10(least)));
  const double ratio = least / decade;
  for (const double factor : {1.0, 2.0, 5.0}) {
    if (ratio <= factor) return factor * decade;
  }
  return 10 * decade;
}

struct Frame {
  double width;
  double last_x;
  double low = 1;
  double high = 1;

  [[nodiscard]] double x(double value) const { return kLeft + (width - kLeft - kRight) * value / last_x; }
  [[nodiscard]] double y(double speedup) const {
    return kFloor - (kFloor - kTop) * std::log(speedup / low) / std::log(high / low);
  }

  // Powers of two over a wide range, and even steps over a narrow one. Both take in 1.
  [[nodiscard]] std::vector<double> levels() const {
    const bool wide = high / low > 6;
    const double step = wide ? std::ceil(std::log2(high / low) / kTicks) : round_step((high - low) / kTicks);
    std::vector<double> levels;
    for (int i = -12; i <= 12; ++i) {
      const double level = wide ? std::exp2(i * step) : i * step + (step <= 1 ? 1 : 0);
      if (level >= low && level <= high) levels.push_back(level);
    }
    if (!wide && step > 1) levels.push_back(1);
    return levels;
  }
};

std::string pixels(double value) { return fmt::format("{:.1f}", value); }

void add_axes(const Frame& frame, Plot& plot) {
  for (const double level : frame.levels()) {
    plot.levels.push_back({{"style", level == 1 ? "baseline" : "grid"},
                           {"y", pixels(frame.y(level))},
                           {"label", fmt::format("{:.3g}", level)}});
  }
  const double step = round_step(std::max(1.0, frame.last_x / kTicks));
  for (int tick = 0; tick * step <= frame.last_x; ++tick) {
    plot.ticks.push_back({{"x", pixels(frame.x(tick * step))}, {"label", fmt::format("{:.0f}", tick * step)}});
  }
}

}  // namespace

Plot progress_plot(const std::vector<Mark>& steps, const std::vector<Mark>& dots, double last_x, int width) {
  Frame frame{static_cast<double>(width), std::max(1.0, last_x)};
  for (const std::vector<Mark>* marks : {&steps, &dots}) {
    for (const Mark& mark : *marks) {
      if (mark.speedup > 0) frame.low = std::min(frame.low, mark.speedup);
      frame.high = std::max(frame.high, mark.speedup);
    }
  }
  frame.low /= 1.05;
  frame.high *= 1.1;
  Plot plot;
  add_axes(frame, plot);
  for (const Mark& dot : dots) {
    const bool passed = dot.speedup > 0;
    plot.dots.push_back({{"style", passed ? "passed" : "failed"},
                         {"x", pixels(frame.x(dot.x))},
                         {"y", pixels(passed ? frame.y(dot.speedup) : kFloor + 7)}});
  }
  std::string line;
  for (const Mark& step : steps) {
    line += fmt::format("{}{:.1f}{}{:.1f}", line.empty() ? "M" : "H", frame.x(step.x), line.empty() ? " " : "V",
                        frame.y(step.speedup));
  }
  if (!line.empty()) line += "H" + pixels(frame.x(frame.last_x));
  plot.frame = {{"width", pixels(width)},
                {"height", pixels(kHeight)},
                {"left", pixels(kLeft)},
                {"right", pixels(width - kRight)},
                {"floor", pixels(kFloor)},
                {"middle", pixels(frame.x(frame.last_x / 2))},
                {"line", line}};
  return plot;
}

}  // namespace wd::forge
