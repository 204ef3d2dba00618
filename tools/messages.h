#pragma once

#include <warpdecode/warpdecode.h>

#include <cstdio>
#include <stdexcept>
#include <string>

namespace wd::cli {

inline void notify(const std::string& notice) { std::fprintf(stderr, "warpdecode: note: %s\n", notice.c_str()); }

inline void check(wd_status status) {
  if (status != WD_OK) throw std::runtime_error(wd_last_error());
}

}  // namespace wd::cli
