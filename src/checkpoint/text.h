// JSON text as Python and text editors really save it.
#pragma once

#include <exception>
#include <string>
#include <string_view>

namespace wd::checkpoint {

constexpr int kMaxJsonDepth = 32;

// Turns UTF-16 into UTF-8, and Python's NaN and Infinity into strings. Refuses nesting past kMaxJsonDepth.
std::string strict_json(std::string text, const std::string& file);

[[noreturn]] void fail_as_invalid_json(const std::string& file, const std::exception& error);

// The start of a user's text, short enough for a message.
std::string excerpt(std::string_view text);

}  // namespace wd::checkpoint
