// Writes a formula as C++. x[] holds the inputs at one place, r[] what is known of its row, and y[] the outputs.
#include <set>

#include "base/error.h"
#include "forge/campaign/search/formula.h"
#include "forge/system/text.h"

namespace wd::forge {
namespace {

template <class T>
unsigned mask_of(const std::vector<Operand>& operands, T Operand::* member, std::type_identity_t<T> wanted) {
  unsigned mask = 0;
  for (std::size_t i = 0; i < operands.size(); ++i) mask |= static_cast<unsigned>(operands[i].*member == wanted) << i;
  return mask;
}

// What follows from a reduction is computed once for the row.
bool is_row_value(const Node& node) { return node.extent == kPerRow && node.passes > 0; }

class Writer {
 public:
  explicit Writer(const Formula& formula) : formula_(formula) {
    for (const Node& node : formula.nodes) {
      if (is_row_value(node)) {
        names_.push_back(fmt::format("r[{}]", row_values_++));
      } else {
        names_.push_back(node.kind == Node::Kind::kPointwise ? fmt::format("v{}", names_.size()) : node.code);
      }
    }
  }

  [[nodiscard]] std::string constants() const {
    const auto by_extent = [&](int extent) { return mask_of(formula_.inputs, &Operand::extent, extent); };
    const auto by_type = [&](DType dtype) { return mask_of(formula_.inputs, &Operand::dtype, dtype); };
    const std::vector<Operand>& outputs = formula_.outputs;
    std::string code = fmt::format(
        "constexpr int kInputs = {}, kOutputs = {};\n"
        "constexpr int kSizedBy = {}, kRowAxis = {};  // a tensor with every element, and the axis where a row begins\n"
        "// A bit for each input, or output. A type with no bit is bfloat16.\n"
        "constexpr unsigned kPerElement = {:#b}, kPerColumn = {:#b}, kPerRow = {:#b}, kPerTensor = {:#b};\n"
        "constexpr unsigned kInFloat32 = {:#b}, kInFloat16 = {:#b}, kInBool = {:#b}, kInInt32 = {:#b}, "
        "kInInt64 = {:#b};\n"
        "constexpr unsigned kOutPerRow = {:#b}, kOutFloat32 = {:#b}, kOutFloat16 = {:#b};\n",
        formula_.inputs.size(), outputs.size(), formula_.sized_by, formula_.row_axis, by_extent(kPerElement),
        by_extent(kPerColumn), by_extent(kPerRow), by_extent(kUniform), by_type(DType::kFloat32),
        by_type(DType::kFloat16), by_type(DType::kBool), by_type(DType::kInt32), by_type(DType::kInt64),
        mask_of(outputs, &Operand::extent, kPerRow), mask_of(outputs, &Operand::dtype, DType::kFloat32),
        mask_of(outputs, &Operand::dtype, DType::kFloat16));
    if (formula_.left >= 0) {
      code += fmt::format("constexpr int kLeft = {}, kRight = {};\nconstexpr bool kRightTransposed = {};\n",
                          formula_.left, formula_.right, formula_.right_transposed);
    }
    if (formula_.reductions.empty()) return code;
    unsigned maxima = 0;
    for (std::size_t pass = 0; pass < formula_.reductions.size(); ++pass) {
      if (formula_.nodes[formula_.reductions[pass]].kind == Node::Kind::kMax) maxima |= 1U << pass;
    }
    return code + fmt::format(
                      "constexpr int kPasses = {}, kRowValues = {};\n"
                      "constexpr unsigned kMaxPasses = {:#b};  // the others are sums\n",
                      formula_.reductions.size(), row_values_, maxima);
  }

  [[nodiscard]] std::string reductions() const {
    if (formula_.reductions.empty()) return "";
    std::string term = "\n// What a pass over the row reduces.\nWF_INLINE V term(int pass, const V* x, const V* r) {\n";
    std::string settle = "\nWF_INLINE void settle(int pass, V total, float columns, const V* x, V* r) {\n";
    for (std::size_t pass = 0; pass < formula_.reductions.size(); ++pass) {
      const int operand = formula_.nodes[formula_.reductions[pass]].arguments[0];
      term += fmt::format("  if (pass == {}) {{\n{}    return {};\n  }}\n", pass, steps({operand}, "    "),
                          names_[operand]);
      settle += fmt::format("  if (pass == {}) {{\n{}  }}\n", pass, row_steps(static_cast<int>(pass) + 1));
    }
    return term + "  return V{};\n}\n" + settle + "}\n";
  }

  [[nodiscard]] std::string finish() const {
    std::vector<int> roots;
    for (const Operand& output : formula_.outputs) roots.push_back(output.node);
    std::string code = "\nWF_INLINE void finish(const V* x, const V* r, V* y) {\n" + steps(roots, "  ");
    for (std::size_t i = 0; i < roots.size(); ++i) code += fmt::format("  y[{}] = {};\n", i, names_[roots[i]]);
    return code + "}\n";
  }

 private:
  [[nodiscard]] std::string expression(const Node& node) const {
    if (node.kind != Node::Kind::kPointwise) return node.kind == Node::Kind::kMean ? "total / columns" : "total";
    std::string code = node.code;
    for (std::size_t i = 0; i < node.arguments.size(); ++i) {
      code = replace_all(code, fmt::format("{{{}}}", i), names_[node.arguments[i]]);
    }
    return code;
  }

  // Declares the temporaries that these nodes need.
  [[nodiscard]] std::string steps(const std::vector<int>& roots, std::string_view indent) const {
    std::set<int> needed(roots.begin(), roots.end());
    std::string code;
    while (!needed.empty()) {
      const int index = needed.extract(std::prev(needed.end())).value();
      const Node& node = formula_.nodes[index];
      if (node.kind != Node::Kind::kPointwise || is_row_value(node)) continue;
      code.insert(0, fmt::format("{}const V {} = {};\n", indent, names_[index], expression(node)));
      needed.insert(node.arguments.begin(), node.arguments.end());
    }
    return code;
  }

  // Computes, once for the row, everything that becomes known after this many passes.
  [[nodiscard]] std::string row_steps(int passes) const {
    std::vector<int> arguments;
    std::string code;
    for (std::size_t index = 0; index < formula_.nodes.size(); ++index) {
      const Node& node = formula_.nodes[index];
      if (!is_row_value(node) || node.passes != passes) continue;
      if (node.kind == Node::Kind::kPointwise) {
        arguments.insert(arguments.end(), node.arguments.begin(), node.arguments.end());
      }
      code += fmt::format("    {} = {};\n", names_[index], expression(node));
    }
    return steps(arguments, "    ") + code;
  }

  const Formula& formula_;
  std::vector<std::string> names_;
  int row_values_ = 0;
};

}  // namespace

std::string code_for(const Formula& formula) {
  constexpr std::size_t kMaxPasses = 8;
  require(formula.reductions.size() <= kMaxPasses, "it has more than {} reductions", kMaxPasses);
  const Writer writer(formula);
  return "// The problem, as traced from its reference.\n" + writer.constants() + writer.reductions() + writer.finish();
}

}  // namespace wd::forge
