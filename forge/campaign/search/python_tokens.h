#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace wd::forge {

// One logical line of Python. A string literal is `"` and then its text; comments are dropped.
struct PythonLine {
  int indent = 0;
  std::vector<std::string> tokens;
};

std::vector<PythonLine> tokenize_python(std::string_view source);

}  // namespace wd::forge
