#include "forge/problem/json.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "forge/system/text.h"

namespace wd::forge {
namespace {

constexpr std::size_t kMaxMembers = 4096;      // an ordered object takes quadratic time to build
constexpr std::size_t kMaxValues = 1'000'000;  // in a file
constexpr int kMaxLines = 1'000'000;

int lines_before(std::string_view text, std::size_t offset) {
  text = text.substr(0, offset);
  return static_cast<int>(std::count(text.begin(), text.end(), '\n'));
}

// Walks JSON text, keeping the path to the current value. The parser keeps no positions, and has no limits.
class Scanner {
 public:
  explicit Scanner(std::string_view text) : text_(text) {}

  // Moves to the next member or item.
  bool next() {
    while (at_ < text_.size()) {
      const char c = text_[at_++];
      if (c == '"') skip_string();
      if (c == '{' || c == '[') {
        levels_.push_back({c == '[', 0});
        path_.emplace_back();
        if (c == '{' && levels_.size() > Field::kMaxDepth) return true;  // or a run of these would pass every limit
      }
      if (levels_.empty()) continue;
      if (c == '}' || c == ']') {
        levels_.pop_back();
        path_.pop_back();
      } else if (c == ':' || (levels_.back().is_array && (c == '[' || c == ','))) {
        const std::size_t index = levels_.back().size++;
        path_.back() = c == ':' ? std::string(last_string_) : fmt::format("[{}]", index);
        return true;
      }
    }
    return false;
  }

  [[nodiscard]] const std::vector<std::string>& path() const { return path_; }
  [[nodiscard]] std::size_t offset() const { return text_.find_first_not_of(" \t\r\n", at_); }
  [[nodiscard]] std::size_t members() const { return levels_.back().is_array ? 0 : levels_.back().size; }

 private:
  struct Level {
    bool is_array;
    std::size_t size;
  };

  void skip_string() {
    const std::size_t start = at_;
    while (at_ < text_.size() && text_[at_] != '"') at_ += text_[at_] == '\\' ? 2 : 1;
    last_string_ = text_.substr(start, at_++ - start);
  }

  std::string_view text_;
  std::size_t at_ = 0;
  std::string_view last_string_;
  std::vector<Level> levels_;
  std::vector<std::string> path_;
};

// nlohmann's message, without its identifier and position.
std::string cause_of(const Json::exception& error) {
  const std::string_view message = error.what();
  const std::size_t start = contains(message, "parse error at") ? message.find(": ") : message.find("] ");
  return printable(std::string(message.substr(start + 2, 200)));
}

}  // namespace

struct Field::Document {  // NOLINT(bugprone-exception-escape): only Json's destructor, which may allocate
  std::string text;
  std::string origin;
  int first_line = 1;
  Json root;

  [[noreturn]] void reject(std::size_t offset, std::string_view problem) const {
    fail(ErrorKind::kBadFile, "{}:{}: {}", origin, first_line + lines_before(text, offset), problem);
  }
};

std::string dump(const Json& value, int indent) {
  return value.dump(indent, ' ', false, Json::error_handler_t::replace);
}

Field Field::parse(std::string text, std::string origin, int first_line) {
  auto document = std::make_shared<Document>();
  document->text = std::move(text);
  document->origin = std::move(origin);
  document->first_line = first_line;
  std::size_t values = 0;
  for (Scanner scanner(document->text); scanner.next();) {
    if (++values > kMaxValues) document->reject(scanner.offset(), fmt::format("more than {} values", kMaxValues));
    if (scanner.path().size() > kMaxDepth) {
      document->reject(scanner.offset(), fmt::format("nested more than {} deep", kMaxDepth));
    }
    if (scanner.members() > kMaxMembers) {
      document->reject(scanner.offset(), fmt::format("an object has more than {} members", kMaxMembers));
    }
  }
  try {
    document->root = Json::parse(document->text);
  } catch (const Json::parse_error& error) {
    document->reject(error.byte - 1, "not JSON: " + cause_of(error));
  } catch (const Json::exception& error) {
    document->reject(0, "not JSON: " + cause_of(error));
  }
  Field field;
  field.value_ = &document->root;
  field.document_ = std::move(document);
  return field;
}

std::vector<Field> Field::parse_lines(std::string_view text, const std::string& origin) {
  constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";  // in the middle of files that were joined
  // All the limits come first, since parsing is slow.
  std::vector<std::pair<int, std::string_view>> lines;
  std::size_t count = 0;
  for (int number = 1; !text.empty(); ++number) {
    std::string_view line = text.substr(0, text.find('\n'));
    text.remove_prefix(std::min(text.size(), line.size() + 1));
    if (line.starts_with(kByteOrderMark)) line.remove_prefix(kByteOrderMark.size());
    if (!trim(line).empty()) lines.emplace_back(number, line);
    for (Scanner scanner(line); count <= kMaxValues && scanner.next();) ++count;
    if (number > kMaxLines || count > kMaxValues) {
      fail(ErrorKind::kBadFile, "{}:{}: more than {} lines or {} values", origin, number, kMaxLines, kMaxValues);
    }
  }
  std::vector<Field> values;
  for (const auto& [number, line] : lines) values.push_back(parse(std::string(line), origin, number));
  return values;
}

Field::operator bool() const { return exists() && !value_->is_null(); }

bool Field::is_boolean() const { return exists() && value_->is_boolean(); }

Field Field::child(const Json* value, std::string step) const {
  Field field = *this;
  field.value_ = value;
  field.path_.push_back(std::move(step));
  return field;
}

Field Field::operator[](const std::string& member) const {
  if (!*this) return child(nullptr, member);
  if (!value_->is_object()) reject_type("an object");
  const auto found = value_->find(member);
  return child(found == value_->end() ? nullptr : &*found, member);
}

std::vector<Field> Field::members() const {
  if (!exists() || !value_->is_object()) reject_type("an object");
  std::vector<Field> fields;
  for (auto member = value_->begin(); member != value_->end(); ++member)
    fields.push_back(child(&*member, member.key()));
  return fields;
}

std::vector<Field> Field::items() const {
  if (!exists() || !value_->is_array()) reject_type("a list");
  std::vector<Field> fields;
  for (const Json& item : *value_) fields.push_back(child(&item, fmt::format("[{}]", fields.size())));
  return fields;
}

// For an absent field, the line of the deepest part of its path that exists.
int Field::line() const {
  std::size_t depth = 0;
  std::size_t offset = 0;
  for (Scanner scanner(document_->text); depth < path_.size() && scanner.next();) {
    const std::vector<std::string>& path = scanner.path();
    if (path.size() == depth + 1 && std::equal(path.begin(), path.end(), path_.begin())) {
      ++depth;
      offset = scanner.offset();
    }
  }
  return document_->first_line + lines_before(document_->text, offset);
}

std::string Field::text() const {
  if (!exists() || !value_->is_string()) reject_type("a string");
  return value_->get<std::string>();
}

std::string Field::name() const {
  std::string value = text();
  if (value.empty()) reject("must not be empty");
  return value;
}

std::string Field::text_or_number() const { return exists() && value_->is_number() ? json() : name(); }

std::vector<std::string> Field::texts() const {
  std::vector<std::string> values;
  if (!*this) return values;
  for (const Field& item : items()) values.push_back(item.text());
  return values;
}

double Field::number() const {
  if (!exists() || !value_->is_number()) reject_type("a number");
  return value_->get<double>();
}

std::int64_t Field::count() const {
  const double value = exists() && value_->is_number() ? number() : -1;
  if (value < 0 || value > 0x1p53 || value != std::floor(value)) reject_type("a whole number from 0 to 2^53");
  return static_cast<std::int64_t>(value);
}

bool Field::boolean_or(bool fallback) const {
  if (!*this) return fallback;
  if (!is_boolean()) reject_type("true or false");
  return value_->get<bool>();
}

std::string Field::json() const {
  if (!exists()) reject_type("a value");
  return dump(*value_);
}

std::string Field::json_without(const std::string& member) const {
  if (!exists() || !value_->is_object()) reject_type("an object");
  Json rest = *value_;
  rest.erase(member);
  return dump(rest);
}

void Field::reject_type(std::string_view expected) const {
  if (!exists()) reject(fmt::format("missing; expected {}", expected));
  reject(fmt::format("expected {}, found {}", expected, dump(*value_).substr(0, 60)));
}

void Field::reject(std::string_view problem) const {
  std::string place;
  for (const std::string& step : path_) place.append(place.empty() || step.starts_with('[') ? "" : ".").append(step);
  if (!place.empty()) place += ": ";
  fail(ErrorKind::kBadFile, "{}:{}: {}", document_->origin, line(), printable(place.append(problem)));
}

}  // namespace wd::forge
