#pragma once

#include <map>
#include <string>
#include <vector>

namespace wd::forge {

struct Mark {
  double x = 0;
  double speedup = 0;  // 0 for a failure
};

using Fields = std::map<std::string, std::string>;

// What plot.mustache draws.
struct Plot {
  Fields frame;
  std::vector<Fields> levels;
  std::vector<Fields> ticks;
  std::vector<Fields> dots;
};

// Speed-up against attempts, with a logarithmic axis: `steps` as a line, and `dots` one by one.
Plot progress_plot(const std::vector<Mark>& steps, const std::vector<Mark>& dots, double last_x, int width);

}  // namespace wd::forge
