// Builds candidates in a sandbox, into a cache that threads and processes can share. It needs no GPU.
#pragma once

#include <optional>
#include <stop_token>
#include <string>
#include <vector>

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
  bool deferred = false;  // a CUDA torch extension, where torch lacks CUDA: ok, but it must be built where it runs
  std::string resources;  // a line for each CUDA kernel: its registers, spills and shared memory
};

// A candidate's fault gives !ok. A missing compiler, a full disk or a stop request throws wd::Error.
Build compile(const Solution& solution, const Target& target, const CompileOptions& options = {});

// Nothing unless the cache has it.
std::optional<Build> find_build(const Solution& solution, const Target& target, const CompileOptions& options = {});

// Side by side, one on each core.
std::vector<Build> compile_all(const std::vector<Solution>& solutions, const Target& target,
                               const CompileOptions& options = {});

// A library that another host built can be loaded here only if this is the same on both.
std::string abi_of(const Solution& solution, const Target& target);

}  // namespace wd::forge
