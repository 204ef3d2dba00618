#include "forge/campaign/search/python_tokens.h"

#include <algorithm>
#include <cctype>

#include "forge/system/text.h"

namespace wd::forge {
namespace {

bool is_digit(char c) { return c >= '0' && c <= '9'; }
bool in_word(char c) { return std::isalnum(static_cast<unsigned char>(c)) != 0 || c == '_'; }

std::size_t string_size(std::string_view text) {
  const bool triple = text.starts_with(std::string(3, text[0]));
  const std::string_view quote = text.substr(0, triple ? 3 : 1);
  std::size_t at = quote.size();
  while (at < text.size() && !text.substr(at).starts_with(quote)) at += text[at] == '\\' ? 2 : 1;
  return std::min(text.size(), at + quote.size());
}

std::size_t token_size(std::string_view text) {
  const bool number = is_digit(text[0]) || (text.size() > 1 && text[0] == '.' && is_digit(text[1]));
  if (!number && !in_word(text[0])) {
    return text.size() > 1 && contains("** // == != <= >=", text.substr(0, 2)) && text[1] != ' ' ? 2 : 1;
  }
  const auto in_number = [&](std::size_t at) {
    const bool exponent_sign = (text[at] == '-' || text[at] == '+') && (text[at - 1] == 'e' || text[at - 1] == 'E');
    return number && (text[at] == '.' || exponent_sign);
  };
  std::size_t size = 1;
  while (size < text.size() && (in_word(text[size]) || in_number(size))) ++size;
  return size;
}

}  // namespace

std::vector<PythonLine> tokenize_python(std::string_view source) {
  std::vector<PythonLine> lines(1);
  int depth = 0;
  while (!source.empty()) {
    const char first = source.front();
    PythonLine& line = lines.back();
    std::size_t size = 1;
    if (first == '#') {
      size = std::min(source.size(), source.find('\n'));
    } else if (first == '\\') {
      size = std::min(source.size() - 1, source.find('\n')) + 1;
    } else if (first == '\n' && depth == 0) {
      lines.emplace_back();
    } else if (std::isspace(static_cast<unsigned char>(first)) != 0) {
      line.indent += static_cast<int>(line.tokens.empty());
    } else if (first == '"' || first == '\'') {
      size = string_size(source);
      line.tokens.push_back(std::string("\"").append(source.substr(1, size < 2 ? 0 : size - 2)));
    } else {
      size = token_size(source);
      const std::string& token = line.tokens.emplace_back(source.substr(0, size));
      depth += static_cast<int>(contains("([{", token)) - static_cast<int>(contains(")]}", token));
    }
    source.remove_prefix(size);
  }
  std::erase_if(lines, [](const PythonLine& line) { return line.tokens.empty(); });
  return lines;
}

}  // namespace wd::forge
