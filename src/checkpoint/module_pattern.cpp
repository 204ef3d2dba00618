#include "checkpoint/module_pattern.h"

#include <fmt/core.h>
#include <fnmatch.h>

#include <algorithm>
#include <regex>
#include <string_view>

#include "checkpoint/text.h"

namespace wd::checkpoint {
namespace {

constexpr size_t kLongestPattern = 2048;
constexpr size_t kMostWildPatterns = 4096;

std::regex compiled(const std::string& expression, const Config& source) {
  auto flags = std::regex::ECMAScript | std::regex::nosubs;
#ifdef __GLIBCXX__
  flags |= std::regex_constants::__polynomial;  // never backtracks, so no pattern takes exponential time
#endif
  try {
    return std::regex(expression, flags);
  } catch (const std::regex_error&) {
    source.unsupported(fmt::format("the regular expression '{}' is not understood", excerpt(expression)));
  }
}

// "a.b" gives "a", "a.b" and "b".
std::vector<std::string_view> runs_of(std::string_view name) {
  std::vector<std::string_view> runs;
  for (size_t start = 0; start < name.size(); ++start) {
    if (start > 0 && name[start - 1] != '.') continue;
    for (size_t end = start; end <= name.size(); ++end) {
      if (end == name.size() || name[end] == '.') runs.push_back(name.substr(start, end - start));
    }
  }
  return runs;
}

}  // namespace

void ModulePatterns::add(const std::string& pattern, const Config& source, size_t rule) {
  if (pattern.size() > kLongestPattern) source.reject(fmt::format("a pattern's limit is {} bytes", kLongestPattern));
  if (pattern.starts_with("re:")) {
    const auto test = [expression = compiled(pattern.substr(3), source)](const std::string& name) {
      return std::regex_search(name, expression, std::regex_constants::match_continuous);
    };
    tests_.emplace_back(test, rule);
  } else if (pattern.find_first_of("*?[") != std::string::npos) {
    const auto test = [glob = "*." + pattern + ".*"](const std::string& name) {
      return ::fnmatch(glob.c_str(), ("." + name + ".").c_str(), 0) == 0;
    };
    tests_.emplace_back(test, rule);
  } else {
    runs_.emplace(pattern.substr(0, pattern.find_last_not_of('.') + 1), rule);
  }
  if (tests_.size() > kMostWildPatterns) {
    source.reject(fmt::format("the limit is {} regular expressions and wildcard patterns", kMostWildPatterns));
  }
}

void ModulePatterns::add_list(const Config& list, size_t rule) {
  for (const Config& item : list.items()) add(item.text(), item, rule);
}

std::optional<size_t> ModulePatterns::match(std::span<const std::string> names) const {
  std::optional<size_t> lowest;
  const auto select = [&](size_t rule) { lowest = std::min(rule, lowest.value_or(rule)); };
  for (const std::string& name : names) {
    for (const std::string_view run : runs_of(name)) {
      if (const auto found = runs_.find(run); found != runs_.end()) select(found->second);
    }
    for (const auto& [test, rule] : tests_) {
      if (test(name)) select(rule);
    }
  }
  return lowest;
}

}  // namespace wd::checkpoint
