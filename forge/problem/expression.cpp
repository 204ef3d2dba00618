#include "forge/problem/expression.h"

#include <cctype>
#include <charconv>
#include <cmath>

#include "base/error.h"
#include "forge/system/text.h"

namespace wd::forge {
namespace {

constexpr std::size_t kMaxLength = 1000;  // which bounds the recursion

// NOLINTBEGIN(misc-no-recursion)
class Parser {
 public:
  Parser(std::string_view text, const std::map<std::string, std::int64_t>& names) : rest_(text), names_(names) {}

  double whole() {
    const double value = sum();
    require(trim(rest_).empty(), "unexpected \"{}\"", trim(rest_));
    require(std::isfinite(value), "the result is not a finite number");
    return value;
  }

 private:
  bool take(std::string_view token) {
    rest_ = trim(rest_);
    if (!rest_.starts_with(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  double sum() {
    double value = product();
    while (true) {
      if (take("+")) {
        value += product();
      } else if (take("-")) {
        value -= product();
      } else {
        return value;
      }
    }
  }

  double product() {
    double value = signed_power();
    while (true) {
      if (take("*")) {
        value *= signed_power();
      } else if (take("//")) {
        value = std::floor(value / divisor());
      } else if (take("/")) {
        value /= divisor();
      } else if (take("%")) {
        const double modulus = divisor();
        value -= modulus * std::floor(value / modulus);
      } else {
        return value;
      }
    }
  }

  double divisor() {
    const double value = signed_power();
    require(value != 0, "division by zero");
    return value;
  }

  double signed_power() {
    if (take("-")) return -signed_power();
    if (take("+")) return signed_power();
    const double base = atom();
    return take("**") ? std::pow(base, signed_power()) : base;
  }

  double atom() {
    if (take("(")) {
      const double value = sum();
      require(take(")"), "a parenthesis is not closed");
      return value;
    }
    require(!rest_.empty(), "it ends too soon");
    return std::isdigit(static_cast<unsigned char>(rest_[0])) != 0 || rest_[0] == '.' ? number() : name();
  }

  double number() {
    double value = 0;
    const auto [end, error] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), value);
    require(error == std::errc{}, "unexpected \"{}\"", rest_);
    rest_.remove_prefix(end - rest_.data());
    return value;
  }

  double name() {
    const std::string word(rest_.substr(0, rest_.find_first_of(" \t\n+-*/%()")));
    require(!word.empty(), "unexpected \"{}\"", rest_);
    const auto found = names_.find(word);
    require(found != names_.end(), "\"{}\" is not an axis with a value", word);
    rest_.remove_prefix(word.size());
    return static_cast<double>(found->second);
  }

  std::string_view rest_;
  const std::map<std::string, std::int64_t>& names_;
};
// NOLINTEND(misc-no-recursion)

}  // namespace

double evaluate(std::string_view expression, const std::map<std::string, std::int64_t>& names) {
  require(expression.size() <= kMaxLength, "longer than {} characters", kMaxLength);
  return Parser(expression, names).whole();
}

}  // namespace wd::forge
