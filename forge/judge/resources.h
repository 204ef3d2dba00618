// What a CUDA kernel takes of a multiprocessor, as nvcc --resource-usage tells it.
#pragma once

#include <string>

namespace wd::forge {

// Takes that account out of a compiler's log, and returns it as a line for each kernel.
std::string take_resource_usage(std::string& log);

// A kernel's name as it was written, cut short and fit to print.
std::string demangle(const std::string& name);

}  // namespace wd::forge
