// Where a search looks, from the words of a command line.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "cuda/experts/tuning.h"

namespace wd::tune {

// Those whose names start with one of `prefixes`, or all if there is none. Never one that changes the output's bits.
std::vector<Knob> knobs_named(const std::vector<std::string>& prefixes);

// The designs that can be fastest, unless there are prefixes and none is "design".
std::vector<Design> designs_named(const std::vector<std::string>& prefixes);

// The settings of the best kernels of a warpforge run, or of one such source file. Throws if there is none.
std::vector<Tuning> winners_in(const std::filesystem::path& place);

}  // namespace wd::tune
