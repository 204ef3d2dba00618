#include "forge/campaign/search/tunable.h"

#include <algorithm>
#include <charconv>

#include "base/error.h"
#include "forge/problem/expression.h"
#include "forge/system/text.h"

namespace wd::forge {
namespace {

constexpr std::size_t kFamilyDigits = 16;

std::vector<std::string> words_of(std::string_view text, std::string_view separators) {
  std::string spaced(text);
  std::ranges::replace_if(spaced, [&](char c) { return separators.find(c) != std::string_view::npos; }, ' ');
  std::vector<std::string> words = split(spaced, ' ');
  std::erase(words, "");
  return words;
}

struct Directive {
  std::string_view code;  // what stands before the comment
  std::string_view text;  // what follows the keyword
};

std::optional<Directive> find_directive(std::string_view line, std::string_view keyword) {
  const std::size_t at = line.find(keyword);
  if (at == std::string_view::npos) return std::nullopt;
  std::string_view code = line.substr(0, at);
  code = code.substr(0, code.find_last_not_of(" \t") + 1);
  if (!code.ends_with("//") && !code.ends_with('#')) return std::nullopt;
  code.remove_suffix(code.ends_with('#') ? 1 : 2);
  return Directive{code.substr(0, code.find_last_not_of(" \t;,") + 1), line.substr(at + keyword.size())};
}

// From "constexpr int kTile =", "#define TILE" or "TILE: int =".
std::string name_before(std::string_view declaration) {
  declaration = trim(declaration);
  const bool is_macro = declaration.starts_with("#define");
  if (declaration.starts_with("//") || (!is_macro && (declaration.starts_with('#') || !declaration.ends_with('=')))) {
    return "";
  }
  const std::vector<std::string> words = words_of(declaration.substr(0, declaration.find(": ")), " \t=");
  return words.empty() ? "" : words.back();
}

bool holds(std::string_view requirement, const std::map<std::string, std::int64_t>& values) {
  const std::size_t start = requirement.find_first_of("<>=!");
  const std::size_t end = std::min(requirement.size(), requirement.find_first_not_of("<>=!", start));
  require(start != std::string_view::npos, "expected a comparison");
  const std::string_view relation = requirement.substr(start, end - start);
  const double left = evaluate(trim(requirement.substr(0, start)), values);
  const double right = evaluate(trim(requirement.substr(end)), values);
  if (relation == "==" || relation == "!=") return (left == right) == (relation == "==");
  if (relation == "<" || relation == ">=") return (left < right) == (relation == "<");
  require(relation == ">" || relation == "<=", "unknown comparison {}", relation);
  return (left > right) == (relation == ">");
}

}  // namespace

Tunable::Tunable(Solution solution) : solution_(std::move(solution)) {
  for (std::size_t source = 0; source < solution_.sources.size(); ++source) {
    std::size_t offset = 0;
    for (const std::string& line : split(solution_.sources[source].content, '\n')) {
      read_line(line, source, offset);
      offset += line.size() + 1;
    }
  }
}

void Tunable::read_line(std::string_view line, std::size_t source, std::size_t offset) {
  if (const auto rule = find_directive(line, "require:")) requirements_.emplace_back(trim(rule->text));
  const std::optional<Directive> tune = find_directive(line, "tune:");
  if (!tune) return;
  const std::size_t start = tune->code.find_last_of(" \t=") + 1;
  const std::string value(tune->code.substr(start));
  Knob knob{name_before(tune->code.substr(0, start)), {}};
  for (const std::string& word : words_of(tune->text, " \t\r,")) {
    if (std::ranges::count(knob.values, word) == 0) knob.values.push_back(word);
  }
  if (knob.name.empty() || knob.values.empty() || value.empty()) return;
  if (std::ranges::count(knob.values, value) == 0) knob.values.push_back(value);
  origin_.push_back(static_cast<int>(std::ranges::find(knob.values, value) - knob.values.begin()));
  places_.push_back({source, offset + start, value.size()});
  knobs_.push_back(std::move(knob));
}

Solution Tunable::with(const std::vector<std::string>& values) const {
  Solution solution = solution_;
  for (std::size_t i = places_.size(); i-- > 0;) {
    solution.sources[places_[i].source].content.replace(places_[i].offset, places_[i].size, values[i]);
  }
  return solution;
}

std::string Tunable::family() const {
  return digest_of(with(std::vector<std::string>(knobs_.size()))).substr(0, kFamilyDigits);
}

Solution Tunable::at(const Point& point) const {
  std::vector<std::string> values(knobs_.size());
  for (std::size_t i = 0; i < knobs_.size(); ++i) values[i] = knobs_[i].values.at(point.at(i));
  return with(values);
}

bool Tunable::allows(const Point& point) const {
  std::map<std::string, std::int64_t> numbers;
  for (std::size_t i = 0; i < knobs_.size(); ++i) {
    const std::string& value = knobs_[i].values.at(point.at(i));
    std::int64_t number = value == "true" || value == "True" ? 1 : 0;
    std::from_chars(value.data(), value.data() + value.size(), number);
    numbers[knobs_[i].name] = number;
  }
  return std::ranges::all_of(requirements_, [&](const std::string& requirement) {
    try {
      return holds(requirement, numbers);
    } catch (const Error& error) {
      fail(ErrorKind::kBadFile, "{}: \"require: {}\": {}", solution_.entry_file, requirement, error.what());
    }
  });
}

std::string Tunable::describe(const Point& point) const {
  std::vector<std::string> settings(knobs_.size());
  for (std::size_t i = 0; i < knobs_.size(); ++i) settings[i] = knobs_[i].name + "=" + knobs_[i].values.at(point.at(i));
  return join(settings, " ");
}

std::optional<Point> Tunable::locate(const std::string& description) const {
  const std::vector<std::string> settings = words_of(description, " ");
  if (settings.size() != knobs_.size()) return std::nullopt;
  Point point;
  for (std::size_t i = 0; i < knobs_.size(); ++i) {
    const std::vector<std::string>& values = knobs_[i].values;
    const auto found = std::ranges::find(values, settings[i].substr(settings[i].find('=') + 1));
    if (found == values.end()) return std::nullopt;
    point.push_back(static_cast<int>(found - values.begin()));
  }
  return point;
}

}  // namespace wd::forge
