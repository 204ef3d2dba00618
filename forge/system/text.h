#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace wd::forge {

inline bool contains(std::string_view text, std::string_view part) { return text.find(part) != std::string_view::npos; }

// Empty pieces are kept.
std::vector<std::string> split(std::string_view text, char separator);
std::string join(const std::vector<std::string>& pieces, std::string_view separator);
std::string_view trim(std::string_view text);

std::string replace_all(std::string text, std::string_view from, std::string_view to);

// As one word of a shell command.
std::string shell_quoted(const std::string& word);

// Without the middle, if it is longer than the limit.
std::string shorten(std::string_view text, std::size_t limit);

// With '?' for each control character but tab and line feed, so that a candidate's words cannot steer a terminal.
std::string printable(std::string text);

}  // namespace wd::forge
