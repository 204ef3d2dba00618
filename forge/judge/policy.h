// A candidate is what it says it is: built from its sources, and using no library that it does not declare.
#pragma once

#include <string>
#include <vector>

#include "forge/problem/solution.h"

namespace wd::forge {

// Among the languages or the dependencies.
bool declares(const Solution& solution, const std::string& library);

// Each returns the objection, or nothing.
std::string check_imports(const Solution& solution, const std::vector<std::string>& undefined_symbols);
std::string check_kernels(const Solution& solution, const std::vector<std::string>& launched);

}  // namespace wd::forge
