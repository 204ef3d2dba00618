// What won and what failed on similar problems, in this run and in the earlier ones that its config names.
#pragma once

#include <string>

#include "forge/campaign/run.h"

namespace wd::forge {

// Throws wd::Error, naming it, if an earlier run cannot be read.
void check_earlier_runs(const Run& run);

struct Lesson {
  std::string account;  // markdown
  std::optional<Solution> winner;
};

// The most similar first.
std::vector<Lesson> lessons_for(Run& run, const Track& track);

}  // namespace wd::forge
