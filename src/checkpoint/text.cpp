#include "checkpoint/text.h"

#include <array>
#include <utility>

#include "base/error.h"
#include "base/unicode.h"

namespace wd::checkpoint {
namespace {

// The length of the string that opens `rest`, quotes included.
size_t string_length(std::string_view rest) {
  size_t at = 1;
  while (at < rest.size() && rest[at] != '"') at += rest[at] == '\\' ? 2 : 1;
  return at + 1;
}

std::string_view python_number_at(std::string_view rest) {
  constexpr std::array<std::string_view, 3> kWords = {"NaN", "Infinity", "-Infinity"};
  for (const std::string_view word : kWords) {
    if (rest.starts_with(word)) return word;
  }
  return {};
}

}  // namespace

std::string strict_json(std::string text, const std::string& file) {
  text = to_utf8(std::move(text), file);
  std::string strict;
  strict.reserve(text.size());
  int depth = 0;
  for (std::string_view rest = text; !rest.empty();) {
    const char first = rest.front();
    if (const std::string_view word = python_number_at(rest); !word.empty()) {
      strict.append("\"").append(word).append("\"");
      rest.remove_prefix(word.size());
      continue;
    }
    if (first == '}' || first == ']') --depth;
    if ((first == '{' || first == '[') && ++depth > kMaxJsonDepth) {
      fail(ErrorKind::kBadFile, "{}: nests more than {} levels deep", file, kMaxJsonDepth);
    }
    const std::string_view token = rest.substr(0, first == '"' ? string_length(rest) : 1);
    strict += token;
    rest.remove_prefix(token.size());
  }
  return strict;
}

void fail_as_invalid_json(const std::string& file, const std::exception& error) {
  std::string_view cause = error.what();
  if (const size_t end = cause.find("] "); end != std::string_view::npos) cause.remove_prefix(end + 2);
  fail(ErrorKind::kBadFile, "{}: is not valid JSON: {}", file, excerpt(cause.substr(0, cause.find("; last read"))));
}

std::string excerpt(std::string_view text) {
  constexpr size_t kLongest = 200;
  std::string shown;
  for (const char letter : text.substr(0, kLongest)) shown += letter >= ' ' && letter <= '~' ? letter : '?';
  return text.size() > kLongest ? shown + "..." : shown;
}

}  // namespace wd::checkpoint
