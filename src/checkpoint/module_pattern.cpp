#include "checkpoint/module_pattern.h"

#include <fmt/core.h>
#include <fnmatch.h>

#include <algorithm>
#include <regex>

#include "checkpoint/text.h"

namespace wd::checkpoint {
namespace {

constexpr size_t kLongestPattern = 2048;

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

}  // namespace

void ModulePatterns::add(const std::string& pattern, const Config& source) {
  if (pattern.size() > kLongestPattern) source.reject(fmt::format("a pattern's limit is {} bytes", kLongestPattern));
  if (pattern.starts_with("re:")) {
    tests_.emplace_back([expression = compiled(pattern.substr(3), source)](const std::string& name) {
      return std::regex_search(name, expression, std::regex_constants::match_continuous);
    });
  } else if (pattern.find_first_of("*?[") != std::string::npos) {
    tests_.emplace_back([glob = "*." + pattern + ".*"](const std::string& name) {
      return ::fnmatch(glob.c_str(), ("." + name + ".").c_str(), 0) == 0;
    });
  } else {
    runs_.push_back("." + pattern + (pattern.ends_with('.') ? "" : "."));
  }
}

void ModulePatterns::add_list(const Config& list) {
  for (const Config& item : list.items()) add(item.text(), item);
}

bool ModulePatterns::match_any(std::span<const std::string> names) const {
  return std::ranges::any_of(names, [&](const std::string& name) {
    const std::string dotted = "." + name + ".";
    return std::ranges::any_of(runs_, [&](const std::string& run) { return dotted.find(run) != std::string::npos; }) ||
           std::ranges::any_of(tests_, [&](const auto& test) { return test(name); });
  });
}

}  // namespace wd::checkpoint
