// Walks through straight-line Python: assignments, arithmetic and calls. Anything else is beyond a formula.
#include <algorithm>
#include <cstdlib>

#include "base/error.h"
#include "forge/campaign/search/formula.h"
#include "forge/campaign/search/python_tokens.h"
#include "forge/campaign/search/torch_ops.h"

namespace wd::forge {
namespace {

using Variables = std::map<std::string, Symbol>;
using Tokens = std::vector<std::string>;

// NOLINTBEGIN(misc-no-recursion): a grammar recurses, and `unary` bounds the depth.
class ExpressionReader {
 public:
  ExpressionReader(TorchOps& ops, const Variables& variables, const Tokens& tokens, std::size_t start)
      : ops_(ops), variables_(variables), tokens_(tokens), at_(start) {}

  Symbol read() {
    Symbol value = list("");
    require(peek().empty(), "it uses `{}`", peek());
    return value;
  }

 private:
  static constexpr int kMaxDepth = 64;

  [[nodiscard]] std::string peek(std::size_t ahead = 0) const {
    return at_ + ahead < tokens_.size() ? tokens_[at_ + ahead] : "";
  }

  std::string take() {
    require(at_ < tokens_.size(), "a line ends early");
    return tokens_[at_++];
  }

  bool accept(std::string_view token) {
    const bool found = peek() == token;
    at_ += static_cast<std::size_t>(found);
    return found;
  }

  void expect(std::string_view token) { require(accept(token), "it uses `{}`", peek()); }

  // One value, or a tuple if there is a comma.
  Symbol list(std::string_view closing) {
    std::vector<Symbol> items = {comparison()};
    if (peek() != ",") return closing == "]" ? Symbol::of_tuple(items) : items.front();
    while (accept(",") && peek() != closing) items.push_back(comparison());
    return Symbol::of_tuple(std::move(items));
  }

  Symbol comparison() {
    Symbol value = sum();
    if (!is_comparison(peek())) return value;
    const std::string operation = take();
    return ops_.binary(operation, value, sum());
  }

  Symbol sum() {
    Symbol value = product();
    while (peek() == "+" || peek() == "-") {
      const std::string operation = take();
      value = ops_.binary(operation, value, product());
    }
    return value;
  }

  Symbol product() {
    Symbol value = unary();
    while (peek() == "*" || peek() == "/" || peek() == "//" || peek() == "@") {
      const std::string operation = take();
      value = ops_.binary(operation, value, unary());
    }
    return value;
  }

  Symbol unary() {
    require(++depth_ < kMaxDepth, "it nests too deeply");
    Symbol value = accept("-") ? ops_.binary("*", Symbol::of_number(-1), unary()) : postfix();
    if (accept("**")) value = ops_.binary("**", value, unary());
    --depth_;
    return value;
  }

  Symbol postfix() {
    Symbol value = atom();
    while (peek() == "." || peek() == "[") {
      if (accept("[")) {
        value = subscript(value);
        continue;
      }
      const std::string name = peek(1);
      at_ += 2;
      TorchCall method{name, {}, {}};
      if (value.kind != Symbol::Kind::kName) method.arguments.push_back(value);  // else it is a module
      value = peek() == "(" ? call(std::move(method)) : ops_.attribute(value, name);
    }
    return value;
  }

  Symbol subscript(const Symbol& tuple) {
    require(tuple.kind == Symbol::Kind::kTuple, "it indexes a tensor");
    const Symbol index = sum();
    expect("]");
    const auto size = static_cast<double>(tuple.items.size());
    require(index.kind == Symbol::Kind::kNumber && index.number >= -size && index.number < size, "it has a bad index");
    return tuple.items[static_cast<std::size_t>(index.number < 0 ? index.number + size : index.number)];
  }

  Symbol call(TorchCall call) {
    expect("(");
    while (!accept(")")) {
      if (peek(1) == "=") {
        const std::string keyword = take();
        expect("=");
        call.keywords[keyword] = comparison();
      } else {
        call.arguments.push_back(comparison());
      }
      if (peek() != ")") expect(",");
    }
    return ops_.call(call);
  }

  Symbol atom() {
    const std::string token = take();
    if (token == "(" || token == "[") {
      const std::string_view closing = token == "(" ? ")" : "]";
      Symbol value = list(closing);
      expect(closing);
      return value;
    }
    if (std::isdigit(static_cast<unsigned char>(token[0])) != 0 || (token[0] == '.' && token.size() > 1)) {
      std::string digits = token;
      std::erase(digits, '_');
      return Symbol::of_number(std::strtod(digits.c_str(), nullptr));
    }
    if (peek() == "(") return call({token, {}, {}});
    const auto variable = variables_.find(token);
    return variable != variables_.end() ? variable->second : Symbol::of_name(token);
  }

  TorchOps& ops_;
  const Variables& variables_;
  const Tokens& tokens_;
  std::size_t at_;
  int depth_ = 0;
};
// NOLINTEND(misc-no-recursion)

void assign(TorchOps& ops, Variables& variables, const Tokens& tokens) {
  const auto equals = static_cast<std::size_t>(std::ranges::find(tokens, "=") - tokens.begin());
  const bool unpacks = equals > 1 && equals < tokens.size() && tokens[1] == ",";
  require(equals == 1 || unpacks, "it has a statement that is not a plain assignment, at `{}`", tokens[0]);
  const Symbol value = ExpressionReader(ops, variables, tokens, equals + 1).read();
  require(!unpacks || value.items.size() == (equals + 1) / 2, "it unpacks something that is not a shape");
  for (std::size_t i = 0; i < equals; i += 2) variables[tokens[i]] = unpacks ? value.items[i / 2] : value;
}

// The parameters' names follow the opening parenthesis and the outermost commas.
void bind_parameters(const Tokens& header, std::size_t inputs, Variables& variables) {
  int depth = 0;
  std::size_t bound = 0;
  for (std::size_t i = 0; i + 1 < header.size() && bound < inputs; ++i) {
    const std::string& token = header[i];
    depth += static_cast<int>(token == "(" || token == "[") - static_cast<int>(token == ")" || token == "]");
    if (depth == 1 && (token == "," || i == 2)) {
      variables[header[i + 1]] = Symbol::of(Symbol::Kind::kInput, static_cast<int>(bound++));
    }
  }
}

bool is_run(const PythonLine& line) {
  return line.indent == 0 && line.tokens.size() > 2 && line.tokens[0] == "def" && line.tokens[1] == "run";
}

}  // namespace

Formula read_formula(const Definition& definition) {
  TorchOps ops(definition);
  Variables variables;
  const std::vector<PythonLine> lines = tokenize_python(definition.reference);
  for (const PythonLine& line : lines) {
    const bool is_constant = line.indent == 0 && line.tokens.size() == 3 && line.tokens[1] == "=";
    if (is_constant) assign(ops, variables, line.tokens);
  }
  auto line = std::ranges::find_if(lines, is_run);
  require(line != lines.end(), "it has no `def run`");
  bind_parameters(line->tokens, definition.inputs.size(), variables);
  for (++line; line != lines.end() && line->indent > 0; ++line) {
    const std::string& first = line->tokens[0];
    if (first == "return") return ops.finish(ExpressionReader(ops, variables, line->tokens, 1).read());
    if (first != "assert" && first != "import" && first[0] != '"') assign(ops, variables, line->tokens);
  }
  fail(ErrorKind::kUnsupported, "it returns nothing");
}

}  // namespace wd::forge
