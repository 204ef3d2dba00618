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

std::string axes(const Frame& frame) {
  std::string svg;
  for (const double level : frame.levels()) {
    svg +=
        fmt::format(R"(<path class="{}" d="M{} {:.1f}H{}"/><text x="{}" y="{:.1f}" text-anchor="end">{:.3g}×</text>)",
                    level == 1 ? "baseline" : "grid", kLeft, frame.y(level), frame.width - kRight, kLeft - 8,
                    frame.y(level) + 4, level);
  }
  const double step = round_step(std::max(1.0, frame.last_x / kTicks));
  for (int tick = 0; tick * step <= frame.last_x; ++tick) {
    svg += fmt::format(R"(<text x="{:.1f}" y="{}" text-anchor="middle">{}</text>)", frame.x(tick * step), kFloor + 26,
                       static_cast<long>(tick * step));
  }
  return svg + fmt::format(R"(<text x="{:.1f}" y="{}" text-anchor="middle">attempts</text>)", frame.x(frame.last_x / 2),
                           kHeight - 4);
}

}  // namespace

std::string progress_plot(const std::vector<Mark>& steps, const std::vector<Mark>& dots, double last_x, int width) {
  Frame frame{static_cast<double>(width), std::max(1.0, last_x)};
  for (const std::vector<Mark>* marks : {&steps, &dots}) {
    for (const Mark& mark : *marks) {
      if (mark.speedup > 0) frame.low = std::min(frame.low, mark.speedup);
      frame.high = std::max(frame.high, mark.speedup);
    }
  }
  frame.low /= 1.05;
  frame.high *= 1.1;
  std::string svg = fmt::format(R"(<svg viewBox="0 0 {} {}" role="img" aria-label="Speed-up against attempts">{})",
                                width, kHeight, axes(frame));
  for (const Mark& dot : dots) {
    svg += fmt::format(R"(<circle class="{}" cx="{:.1f}" cy="{:.1f}" r="3"/>)", dot.speedup > 0 ? "passed" : "failed",
                       frame.x(dot.x), dot.speedup > 0 ? frame.y(dot.speedup) : kFloor + 7);
  }
  std::string line;
  for (const Mark& step : steps) {
    line += fmt::format("{}{:.1f}{}{:.1f}", line.empty() ? "M" : "H", frame.x(step.x), line.empty() ? " " : "V",
                        frame.y(step.speedup));
  }
  if (!line.empty()) svg += fmt::format(R"(<path class="best" d="{}H{:.1f}"/>)", line, frame.x(frame.last_x));
  return svg + "</svg>";
}

std::string escape_html(std::string_view text) {
  std::string escaped;
  for (const char c : text) {
    if (std::string_view("&<>\"'").find(c) == std::string_view::npos) {
      escaped += c;
    } else {
      escaped += fmt::format("&#{};", static_cast<int>(c));
    }
  }
  return escaped;
}

}  // namespace wd::forge
