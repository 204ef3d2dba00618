#pragma once

#include <array>
#include <string>
#include <vector>

#include "bench/benchmark.h"
#include "bench/step_benchmark.h"

namespace wd::bench {

constexpr std::array<const char*, 4> kKernelNames{"auto", "scalar", "tile", "grouped"};  // by wd_kernel

// Lines of text, each with its newline.
std::string table_heading(const Layer& layer, const Settings& settings);
std::string table_line(const Row& row);
std::string table_heading(const StepRow& first_row);
std::string table_line(const StepRow& row);

std::string json_report(const std::string& device_name, const Settings& settings, const std::vector<Row>& rows);
std::string json_report(const std::string& device_name, const Settings& settings, const std::vector<StepRow>& rows);

}  // namespace wd::bench
