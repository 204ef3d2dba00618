#include "forge/campaign/secrets.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>

#include "forge/problem/json.h"
#include "forge/system/text.h"

namespace wd::forge {
namespace {

constexpr std::size_t kShortestSecret = 8;         // anything shorter is a placeholder such as "none"
constexpr std::size_t kShortestUnlikelyWord = 16;  // for values that may be mere settings
constexpr std::size_t kNeverAKey = std::string::npos;

bool is_named_like_a_key(const std::string& name) {
  constexpr std::array<std::string_view, 4> kEndings = {"_KEY", "_TOKEN", "_SECRET", "PASSWORD"};
  return std::ranges::any_of(kEndings, [&](std::string_view ending) { return name.ends_with(ending); });
}

// The query's pairs and their values, and the strings of extra_body.
std::vector<std::string> private_parts(const Endpoint& endpoint) {
  std::vector<std::string> parts;
  for (const std::string& pair : split(endpoint.query, '&'))
    parts.insert(parts.end(), {pair, pair.substr(pair.find('=') + 1)});
  if (endpoint.extra_body.empty()) return parts;
  for (const Json& leaf : Json::parse(endpoint.extra_body).flatten()) {
    if (leaf.is_string()) parts.push_back(leaf);
  }
  return parts;
}

}  // namespace

Secrets::Secrets(const std::vector<TeamConfig>& teams, Environment environment) : clean_(std::move(environment)) {
  const auto withhold = [&](const std::string& name, std::size_t shortest_key) {
    if (const auto variable = clean_.extract(name)) add(trim(variable.mapped()), shortest_key);
  };
  for (const TeamConfig& team : teams) withhold(team.endpoint.api_key_env, kShortestSecret);
  for (const TeamConfig& team : teams) {
    for (const std::string& name : team.env) {
      if (clean_.contains(name)) add(trim(clean_.at(name)), kShortestUnlikelyWord);
    }
    for (const std::string& part : private_parts(team.endpoint)) add(part, kShortestUnlikelyWord);
  }
  for (const auto& [name, value] : Environment(clean_)) {
    if (is_named_like_a_key(name)) withhold(name, kNeverAKey);
  }
  std::ranges::sort(values_, std::greater<>(), &std::string::size);
}

void Secrets::add(std::string_view value, std::size_t shortest_key) {
  if (value.size() >= kShortestSecret) values_.emplace_back(value);
  if (value.size() >= shortest_key && !value.starts_with('/')) keys_.emplace_back(value);
}

std::string Secrets::redact(std::string text) const {
  for (const std::string& value : values_) text = replace_all(std::move(text), value, "[redacted]");
  return text;
}

bool Secrets::is_leaked_by(std::string_view source) const {
  return std::ranges::any_of(keys_, [&](const std::string& key) { return contains(source, key); });
}

}  // namespace wd::forge
