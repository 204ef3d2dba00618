#pragma once

#include <sstream>
#include <string>

namespace wd::test {

template <class... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream out;
  out.precision(9);
  (out << ... << parts);
  return out.str();
}

}  // namespace wd::test
