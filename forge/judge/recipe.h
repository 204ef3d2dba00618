// The commands that build a candidate, run in a folder that holds its sources under src/.
#pragma once

#include <string>
#include <vector>

#include "forge/judge/device.h"
#include "forge/problem/solution.h"

namespace wd::forge {

using Words = std::vector<std::string>;

inline constexpr const char* kLibraryName = "candidate.so";
inline constexpr const char* kResourcesName = "resources.txt";  // beside it, if it has CUDA kernels

struct Recipe {
  std::vector<Source> extra_files;
  std::vector<Words> generate;  // these run first, in order
  std::vector<Words> compile;   // independent of each other
  Words objects;                // the candidate's own
  Words link;                   // empty for Python
  std::vector<fs::path> readable;
  std::string toolchain;  // all else that the result depends on
};

Recipe recipe_for(const Solution& solution, const Target& target);

void write_sources(const Solution& solution, const fs::path& folder);

}  // namespace wd::forge
