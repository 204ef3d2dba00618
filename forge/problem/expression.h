#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>

namespace wd::forge {

// Arithmetic as Python reads it: numbers, names, + - * / // % ** and parentheses. Throws wd::Error with the cause.
double evaluate(std::string_view expression, const std::map<std::string, std::int64_t>& names);

}  // namespace wd::forge
