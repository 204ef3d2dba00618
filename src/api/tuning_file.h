// The tuning table as a JSON file; docs/tuning.md describes it.
#pragma once

#include <filesystem>
#include <string>

#include "cuda/experts/tuning_table.h"

namespace wd {

constexpr int kMaxTuningEntries = 4096;

// Errors name the file, the field and the cause.
TuningTable parse_tuning_table(std::string text, std::string file);
TuningTable read_tuning_table(const std::filesystem::path& path);

std::string tuning_table_text(const TuningTable& table);

// "name=value,...", as parse_tuning reads it, after the design if there is one.
std::string tuning_text(const Tuning& tuning);

}  // namespace wd
