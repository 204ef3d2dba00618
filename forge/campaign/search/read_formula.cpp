// Checks a trace and gives its steps their code. The problem's own code ran in the tracer's process, so no text of a
// trace reaches a kernel.
#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <map>

#include "base/error.h"
#include "forge/campaign/search/formula.h"
#include "forge/system/text.h"

namespace wd::forge {
namespace {

constexpr std::size_t kMaxTensors = 16;

const std::map<std::string, std::string>& pointwise_code() {
  static const std::map<std::string, std::string> table = [] {
    std::map<std::string, std::string> code = {{"add", "{0} + {1}"},
                                               {"sub", "{0} - {1}"},
                                               {"mul", "{0} * {1}"},
                                               {"div", "{0} / {1}"},
                                               {"neg", "-{0}"},
                                               {"maximum", "wf_max({0}, {1})"},
                                               {"minimum", "-wf_max(-{0}, -{1})"},
                                               {"pow", "wf_pow({0}, {1})"},
                                               {"atan2", "wf_atan2({0}, {1})"},
                                               {"where", "{0} != 0.0f ? {1} : {2}"},
                                               {"to_float16", "wf_rounded<float16>({0})"},
                                               {"to_bfloat16", "wf_rounded<bfloat16>({0})"},
                                               {"columns", "splat(columns)"}};
    for (const auto& [name, relation] : {std::pair{"lt", "<"}, {"le", "<="}, {"eq", "=="}, {"ne", "!="}}) {
      code[name] = fmt::format("{{0}} {} {{1}} ? splat(1.0f) : splat(0.0f)", relation);
    }
    for (const std::string& name : split("abs sqrt exp expm1 log log1p sin cos tan tanh erf erfc asin acos atan sinh "
                                         "cosh asinh floor ceil trunc round",
                                         ' ')) {
      code[name] = "wf_" + name + "({0})";
    }
    return code;
  }();
  return table;
}

bool is_plain_float(DType dtype) {
  return dtype == DType::kFloat32 || dtype == DType::kFloat16 || dtype == DType::kBFloat16;
}

int index_below(const Field& field, std::size_t limit) {
  if (static_cast<std::size_t>(field.count()) >= limit) field.reject("out of range");
  return static_cast<int>(field.count());
}

std::string literal(const Field& field) {
  const auto value = static_cast<float>(std::strtod(field.text().c_str(), nullptr));
  if (std::isnan(value)) return "__builtin_nanf(\"\")";
  if (std::isinf(value)) return value > 0 ? "__builtin_inff()" : "-__builtin_inff()";
  return fmt::format("{:#}f", value);
}

Node read_input(const Field& step, const Definition& definition, Formula& formula) {
  const int index = index_below(step["input"], definition.inputs.size());
  const TensorSpec& tensor = definition.inputs[index];
  const int extent = index_below(step["extent"], kPerElement + 1);
  if (!tensor.scalar) {
    const DType type = tensor.dtype;
    require(is_plain_float(type) || type == DType::kBool || type == DType::kInt32 || type == DType::kInt64,
            "its input {} is {}", tensor.name, name_of(type));
    formula.inputs[index].extent = extent;
  }
  return {Node::Kind::kInput, fmt::format("x[{}]", index), {}, extent};
}

Node read_product(const Field& step, Formula& formula) {
  require(formula.left < 0, "it has more than one matrix product");
  formula.left = index_below(step["left"], formula.inputs.size());
  formula.right = index_below(step["right"], formula.inputs.size());
  formula.right_transposed = step["transposed"].boolean_or(false);
  formula.dtype = formula.inputs[formula.left].dtype;
  require(is_plain_float(formula.dtype), "it multiplies matrices of {}", name_of(formula.dtype));
  require(formula.inputs[formula.right].dtype == formula.dtype, "its matrices differ in type");
  return {Node::Kind::kProduct, "r[0]", {}, kPerElement};
}

Node read_step(const Field& step, const Definition& definition, Formula& formula) {
  static const std::map<std::string, Node::Kind> reductions = {
      {"sum", Node::Kind::kSum}, {"mean", Node::Kind::kMean}, {"max", Node::Kind::kMax}};
  const std::string op = step["op"].text();
  if (op == "input") return read_input(step, definition, formula);
  if (op == "product") return read_product(step, formula);
  if (op == "constant") return {Node::Kind::kConstant, "splat(" + literal(step["value"]) + ")", {}};
  Node node;
  for (const Field& argument : step["args"].items()) {
    const Node& source = formula.nodes[node.arguments.emplace_back(index_below(argument, formula.nodes.size()))];
    node.extent |= source.extent;
    node.passes = std::max(node.passes, source.passes);
  }
  if (reductions.contains(op) && node.arguments.size() == 1) {
    formula.reductions.push_back(static_cast<int>(formula.nodes.size()));
    return {reductions.at(op), "", node.arguments, kPerRow, static_cast<int>(formula.reductions.size())};
  }
  if (!pointwise_code().contains(op)) step["op"].reject("no such step");
  node.kind = Node::Kind::kPointwise;
  node.code = pointwise_code().at(op);
  return node;
}

}  // namespace

Formula read_formula(const Definition& definition, const Field& trace) {
  require(definition.inputs.size() <= kMaxTensors && definition.outputs.size() <= kMaxTensors,
          "it has more than {} inputs or outputs", kMaxTensors);
  Formula formula;
  for (const TensorSpec& tensor : definition.inputs) formula.inputs.push_back({tensor.dtype});
  formula.dtype = definition.outputs.at(0).dtype;
  for (const Field& step : trace["steps"].items()) formula.nodes.push_back(read_step(step, definition, formula));
  require(formula.left < 0 || formula.reductions.empty(), "it has both a matrix product and a reduction");

  const std::vector<Field> outputs = trace["outputs"].items();
  if (outputs.size() != definition.outputs.size()) trace["outputs"].reject("not those of the definition");
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    const TensorSpec& tensor = definition.outputs[i];
    require(is_plain_float(tensor.dtype), "its output {} is {}", tensor.name, name_of(tensor.dtype));
    const int extent = index_below(outputs[i]["extent"], kPerElement + 1);
    require(extent == kPerElement || !formula.reductions.empty(), "its outputs differ in shape");
    formula.outputs.push_back({tensor.dtype, extent, index_below(outputs[i]["step"], formula.nodes.size())});
  }
  formula.sized_by = index_below(trace["sizes"]["tensor"], definition.inputs.size() + outputs.size());
  formula.row_axis = static_cast<int>(trace["sizes"]["axis"].count());
  return formula;
}

}  // namespace wd::forge
