#include "forge/campaign/secrets.h"

#include <algorithm>
#include <array>

#include "forge/system/text.h"

namespace wd::forge {
namespace {

// Anything shorter is a placeholder such as "none", and striking that out would spoil honest source.
constexpr std::size_t kShortestSecret = 8;

bool is_named_like_a_key(const std::string& name) {
  constexpr std::array<std::string_view, 4> kEndings = {"_KEY", "_TOKEN", "_SECRET", "PASSWORD"};
  return std::ranges::any_of(kEndings, [&](std::string_view ending) { return name.ends_with(ending); });
}

}  // namespace

Secrets::Secrets(const std::vector<std::string>& variables, Environment environment) : clean_(std::move(environment)) {
  std::erase_if(clean_, [&](const auto& variable) {
    const bool secret = is_named_like_a_key(variable.first) || std::ranges::count(variables, variable.first) > 0;
    if (secret && trim(variable.second).size() >= kShortestSecret) values_.emplace_back(trim(variable.second));
    return secret;
  });
  std::sort(values_.begin(), values_.end(), [](const auto& a, const auto& b) { return a.size() > b.size(); });
}

std::string Secrets::redact(std::string text) const {
  for (const std::string& value : values_) text = replace_all(std::move(text), value, "[redacted]");
  return text;
}

std::string replace_all(std::string text, std::string_view from, std::string_view to) {
  for (std::size_t at = text.find(from); at != std::string::npos; at = text.find(from, at + to.size())) {
    text.replace(at, from.size(), to);
  }
  return text;
}

}  // namespace wd::forge
