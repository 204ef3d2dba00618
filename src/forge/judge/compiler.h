// Builds candidates in a sandbox, into a cache that threads and processes can share. It needs no GPU.
#pragma once

#include <stop_token>
#include <string>

#include "forge/judge/device.h"
#include "forge/problem/solution.h"

namespace wd::forge {

// $WARPFORGE_CACHE, else warpforge/ in the user's cache folder.
fs::path default_cache_dir();

struct CompileOptions {
  fs::path cache_dir = default_cache_dir();
  double timeout_seconds = 600;
  std::stop_token stop;
};

struct Build {
  bool ok = false;
  std::string log;   // the compiler's words
  fs::path library;  // empty for Python, which is only checked for syntax
  bool cached = false;
};

// A candidate's fault gives !ok. A missing compiler or a stop request throws wd::Error.
Build compile(const Solution& solution, const Target& target, const CompileOptions& options = {});

}  // namespace wd::forge
