#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace wd::forge {

struct Mark {
  double x = 0;
  double speedup = 0;  // 0 for a failure
};

// Speed-up against attempts, as inline SVG with a logarithmic axis: `steps` as a line, and `dots` one by one.
std::string progress_plot(const std::vector<Mark>& steps, const std::vector<Mark>& dots, double last_x, int width);

// Safe between tags and inside quoted attributes.
std::string escape_html(std::string_view text);

}  // namespace wd::forge
