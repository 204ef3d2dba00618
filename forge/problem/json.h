// Reads JSON so that every error names its file, line and field.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace wd::forge {

using Json = nlohmann::ordered_json;

// One line, or indented. Bytes that are not UTF-8 are replaced.
std::string dump(const Json& value, int indent = -1);

// A place in a parsed document, which may be absent. Accessors throw wd::Error if it is absent or of another type.
class Field {
 public:
  static constexpr int kMaxDepth = 64;

  // `origin` names the text, whose first line has the number `first_line`.
  static Field parse(std::string text, std::string origin, int first_line = 1);
  // One value for each line that is not blank.
  static std::vector<Field> parse_lines(std::string_view text, const std::string& origin);

  // False for a missing member and for null.
  explicit operator bool() const;
  [[nodiscard]] bool exists() const { return value_ != nullptr; }
  [[nodiscard]] bool is_boolean() const;

  Field operator[](const std::string& member) const;
  [[nodiscard]] std::vector<Field> members() const;  // of an object, in the file's order
  [[nodiscard]] std::vector<Field> items() const;    // of an array
  [[nodiscard]] const std::string& key() const { return path_.back(); }
  [[nodiscard]] int line() const;

  [[nodiscard]] std::string text() const;
  [[nodiscard]] std::string name() const;  // text that is not empty
  [[nodiscard]] std::string text_or(const std::string& fallback) const { return *this ? text() : fallback; }
  [[nodiscard]] std::string text_or_number() const;
  [[nodiscard]] std::vector<std::string> texts() const;  // none if absent
  [[nodiscard]] double number() const;
  [[nodiscard]] double number_or(double fallback) const { return *this ? number() : fallback; }
  [[nodiscard]] std::int64_t count() const;  // a whole number, 0 or more
  [[nodiscard]] bool boolean_or(bool fallback) const;
  [[nodiscard]] std::string json() const;
  [[nodiscard]] std::string json_without(const std::string& member) const;  // of an object

  [[noreturn]] void reject(std::string_view problem) const;

 private:
  struct Document;
  [[noreturn]] void reject_type(std::string_view expected) const;
  [[nodiscard]] Field child(const Json* value, std::string step) const;

  std::shared_ptr<const Document> document_;
  const Json* value_ = nullptr;
  std::vector<std::string> path_;  // member names, and "[3]" for items
};

}  // namespace wd::forge
