#include "forge/campaign/search/torch_ops.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"

namespace wd::forge {
namespace {

using Kind = Symbol::Kind;

constexpr std::size_t kMaxNodes = 512;
constexpr std::size_t kMaxInputs = 16;
constexpr std::string_view kAsMask = " ? splat(1.0f) : splat(0.0f)";

const std::map<std::string, std::string>& unary_functions() {
  static const std::map<std::string, std::string> functions = {
      {"abs", "wf_max({0}, -{0})"},
      {"cos", "wf_cos({0})"},
      {"erf", "wf_erf({0})"},
      {"exp", "wf_exp({0})"},
      {"log", "wf_log({0})"},
      {"neg", "-{0}"},
      {"reciprocal", "1.0f / {0}"},
      {"relu", "wf_max({0}, splat(0.0f))"},
      {"rsqrt", "1.0f / wf_sqrt({0})"},
      {"sigmoid", "1.0f / (1.0f + wf_exp(-{0}))"},
      {"silu", "{0} / (1.0f + wf_exp(-{0}))"},
      {"sin", "wf_sin({0})"},
      {"sqrt", "wf_sqrt({0})"},
      {"square", "{0} * {0}"},
      {"tanh", "wf_tanh({0})"},
  };
  return functions;
}

bool among(const std::string& word, std::initializer_list<std::string_view> words) {
  return std::ranges::find(words, word) != words.end();
}

bool is_supported(DType dtype) {
  return dtype == DType::kFloat32 || dtype == DType::kFloat16 || dtype == DType::kBFloat16;
}

bool is_true(const Symbol* symbol) { return symbol != nullptr && (symbol->name == "True" || symbol->number != 0); }

double fold(const std::string& operation, double left, double right) {
  if (operation == "**") return std::pow(left, right);
  if (operation == "+" || operation == "-") return operation == "+" ? left + right : left - right;
  if (operation == "*" || operation == "/") return operation == "*" ? left * right : left / right;
  require(operation == "//", "it uses the operator {}", operation);
  return std::floor(left / right);
}

// Casts between floating-point types are left out: the templates work in float32 and round once.
void require_float_cast(const TorchCall& call) {
  const Symbol* type = call.find(1, "dtype");
  if (call.function != "to" || type == nullptr) return;
  require(among(type->name.substr(type->name.rfind('.') + 1), {"float32", "float", "float16", "bfloat16", "dtype"}),
          "it casts to {}", type->name);
}

}  // namespace

bool is_comparison(const std::string& operation) { return among(operation, {"<", "<=", ">", ">=", "==", "!="}); }

Symbol Symbol::of_number(double value) { return {Kind::kNumber, value, 0, false, "", {}}; }
Symbol Symbol::of_name(std::string name) { return {Kind::kName, 0, 0, false, std::move(name), {}}; }
Symbol Symbol::of_tuple(std::vector<Symbol> items) { return {Kind::kTuple, 0, 0, false, "", std::move(items)}; }
Symbol Symbol::of(Kind kind, int index) { return {kind, 0, index, false, "", {}}; }

const Symbol* TorchCall::find(std::size_t position, const std::string& keyword) const {
  const auto named = keywords.find(keyword);
  const Symbol* found = named == keywords.end() ? nullptr : &named->second;
  if (position < arguments.size()) found = &arguments[position];
  return found != nullptr && found->name == "None" ? nullptr : found;
}

const Symbol& TorchCall::get(std::size_t position, const std::string& keyword) const {
  const Symbol* found = find(position, keyword);
  if (found == nullptr) fail(ErrorKind::kUnsupported, "it calls {} without {}", function, keyword);
  return *found;
}

TorchOps::TorchOps(const Definition& definition) : definition_(definition) {
  require(!definition.outputs.empty() && !definition.outputs[0].shape.empty(), "its output is not a tensor");
  require(definition.inputs.size() <= kMaxInputs, "it has more than {} inputs", kMaxInputs);
  output_ = dimensions_of(definition.outputs[0]);
  formula_.dtype = definition.outputs[0].dtype;
  formula_.input_extents.assign(definition.inputs.size(), kUniform);
  require(is_supported(formula_.dtype), "its output is {}", name_of(formula_.dtype));
  for (const TensorSpec& tensor : definition.outputs) {
    require(dimensions_of(tensor) == output_ && tensor.dtype == formula_.dtype, "its outputs differ in shape or type");
  }
  for (const TensorSpec& tensor : definition.inputs) {
    require(tensor.scalar || is_supported(tensor.dtype), "its input {} is {}", tensor.name, name_of(tensor.dtype));
    formula_.input_types.push_back(tensor.dtype);
  }
}

// Constant axes go by their values, since two names may have one.
TorchOps::Dimensions TorchOps::dimensions_of(const TensorSpec& tensor) const {
  Dimensions dimensions = tensor.shape;
  for (const Axis& axis : definition_.axes) {
    if (axis.kind == Axis::Kind::kConst) std::ranges::replace(dimensions, axis.name, std::to_string(axis.value));
  }
  return dimensions;
}

int TorchOps::node_of(const Symbol& symbol) {
  if (symbol.kind == Kind::kNode) return symbol.index;
  if (symbol.kind == Kind::kNumber) {
    const auto value = static_cast<float>(symbol.number);
    require(std::isfinite(value), "it has a constant that is not finite");
    return add({Node::Kind::kConstant, fmt::format("splat({:#}f)", value), {}}).index;
  }
  require(symbol.kind == Kind::kInput, "it computes with {}", symbol.name.empty() ? "a tuple" : symbol.name);
  const TensorSpec& tensor = definition_.inputs.at(symbol.index);
  const Dimensions dimensions = dimensions_of(tensor);
  require(!symbol.transposed && (tensor.scalar || dimensions == output_ || dimensions == Dimensions{output_.back()}),
          "the input {} is shaped like neither the output nor one of its rows", tensor.name);
  int& extent = formula_.input_extents[symbol.index];
  if (!tensor.scalar) extent = dimensions == output_ ? kPerElement : kPerColumn;
  return add({Node::Kind::kInput, fmt::format("x[{}]", symbol.index), {}, extent}).index;
}

Symbol TorchOps::add(Node node) {
  std::vector<Node>& nodes = formula_.nodes;
  const auto index = static_cast<std::size_t>(std::ranges::find(nodes, node) - nodes.begin());
  require(index < kMaxNodes, "it has more than {} steps", kMaxNodes);
  if (index == nodes.size()) nodes.push_back(std::move(node));
  return Symbol::of(Kind::kNode, static_cast<int>(index));
}

Symbol TorchOps::pointwise(const std::string& code, const std::vector<Symbol>& arguments) {
  Node node{Node::Kind::kPointwise, code, {}};
  for (const Symbol& argument : arguments) {
    const int index = node.arguments.emplace_back(node_of(argument));
    node.extent |= formula_.nodes[index].extent;
    node.passes = std::max(node.passes, formula_.nodes[index].passes);
  }
  return add(std::move(node));
}

Symbol TorchOps::binary(const std::string& operation, const Symbol& left, const Symbol& right) {
  if (left.kind == Kind::kNumber && right.kind == Kind::kNumber) {
    return Symbol::of_number(fold(operation, left.number, right.number));
  }
  if (operation == "@") return product(left, right);
  if (operation == "**") return power(left, right);
  if (is_comparison(operation)) return pointwise(fmt::format("{{0}} {} {{1}}{}", operation, kAsMask), {left, right});
  require(operation != "//" && operation != "%", "it uses the operator {}", operation);
  return pointwise("{0} " + operation + " {1}", {left, right});
}

Symbol TorchOps::power(const Symbol& base, const Symbol& exponent) {
  const double value = exponent.number;
  require(value == 2 || value == 3 || std::abs(value) == 0.5, "it raises to a power other than 2, 3 or a half");
  if (value >= 2) return pointwise(value == 2 ? "{0} * {0}" : "{0} * {0} * {0}", {base});
  return pointwise(unary_functions().at(value > 0 ? "sqrt" : "rsqrt"), {base});
}

Symbol TorchOps::reduce(Node::Kind kind, const Symbol& operand) {
  const int argument = node_of(operand);
  require((formula_.nodes[argument].extent & kPerColumn) != 0, "it reduces a value that has no columns");
  for (const int earlier : formula_.reductions) {
    const Node& node = formula_.nodes[earlier];
    if (node.kind == kind && node.arguments[0] == argument) return Symbol::of(Kind::kNode, earlier);
  }
  Symbol result = add({kind, "", {argument}, kPerRow, static_cast<int>(formula_.reductions.size()) + 1});
  formula_.reductions.push_back(result.index);
  return result;
}

Symbol TorchOps::product(const Symbol& left, const Symbol& right) {
  require(formula_.left < 0, "it has more than one matrix product");
  require(left.kind == Kind::kInput && right.kind == Kind::kInput && !left.transposed,
          "it multiplies matrices that are not plain inputs");
  require(
      formula_.input_types.at(left.index) == formula_.dtype && formula_.input_types.at(right.index) == formula_.dtype,
      "its matrices differ in type from its output");
  Dimensions first = dimensions_of(definition_.inputs.at(left.index));
  Dimensions second = dimensions_of(definition_.inputs.at(right.index));
  if (right.transposed) std::ranges::reverse(second);
  require(!first.empty() && second.size() == 2 && first.back() == second[0], "its matrix product is batched");
  first.back() = second[1];
  require(first == output_, "its matrix product is not shaped like its output");
  formula_.left = left.index;
  formula_.right = right.index;
  formula_.right_transposed = right.transposed;
  return add({Node::Kind::kProduct, "r[0]", {}, kPerElement});
}

Symbol TorchOps::attribute(const Symbol& object, const std::string& name) {
  if (object.kind == Kind::kName) {
    return name == "pi" ? Symbol::of_number(M_PI) : Symbol::of_name(object.name + "." + name);
  }
  if (object.kind == Kind::kTuple && name == "values" && !object.items.empty()) return object.items.front();
  if (object.kind == Kind::kInput && (name == "T" || name == "mT")) {
    Symbol flipped = object;
    flipped.transposed = !object.transposed;
    return flipped;
  }
  if (name != "shape") return Symbol::of_name("a tensor's ." + name);
  std::vector<Symbol> sizes;
  for (const std::string& size :
       object.kind == Kind::kInput ? dimensions_of(definition_.inputs.at(object.index)) : output_) {
    const bool constant = size.find_first_not_of("0123456789") == std::string::npos;
    sizes.push_back(constant ? Symbol::of_number(std::stod(size)) : Symbol::of_name("the size " + size));
  }
  return Symbol::of_tuple(std::move(sizes));
}

void TorchOps::require_last_axis(const Symbol& axis) const {
  const double index = (axis.items.size() == 1 ? axis.items.front() : axis).number;
  const bool single = axis.kind == Kind::kNumber || axis.items.size() == 1;
  require(single && (index == -1 || index + 1 == static_cast<double>(output_.size())),
          "it reduces along an axis other than the last");
}

Symbol TorchOps::reduction_call(const TorchCall& call) {
  const Symbol& operand = call.get(0, "input");
  require_last_axis(call.get(1, "dim"));
  require(is_true(call.find(call.function == "var" ? 3 : 2, "keepdim")), "it reduces without keepdim");
  if (call.function == "var") {
    const Symbol* bias = call.keywords.contains("correction") ? call.find(2, "correction") : call.find(2, "unbiased");
    require(bias != nullptr && !is_true(bias), "it takes an unbiased variance");
    const Symbol centred = binary("-", operand, reduce(Node::Kind::kMean, operand));
    return reduce(Node::Kind::kMean, binary("*", centred, centred));
  }
  if (among(call.function, {"sum", "mean"})) {
    return reduce(call.function == "sum" ? Node::Kind::kSum : Node::Kind::kMean, operand);
  }
  const Symbol largest = reduce(Node::Kind::kMax, operand);
  return call.function == "amax" ? largest : Symbol::of_tuple({largest, Symbol::of_name("the indices of a maximum")});
}

Symbol TorchOps::normalise(const TorchCall& call, bool centred) {
  require(call.get(1, "normalized_shape").items.size() == 1, "it normalises over more than the last axis");
  Symbol value = call.get(0, "input");
  if (centred) value = binary("-", value, reduce(Node::Kind::kMean, value));
  const Symbol layer_norm_epsilon = Symbol::of_number(1e-5);
  const Symbol* epsilon = centred ? call.find(4, "eps") : &call.get(3, "eps");
  const Symbol variance = binary("+", reduce(Node::Kind::kMean, binary("*", value, value)),
                                 epsilon != nullptr ? *epsilon : layer_norm_epsilon);
  value = binary("*", value, power(variance, Symbol::of_number(-0.5)));
  if (const Symbol* weight = call.find(2, "weight")) value = binary("*", value, *weight);
  if (const Symbol* bias = centred ? call.find(3, "bias") : nullptr) value = binary("+", value, *bias);
  return value;
}

Symbol TorchOps::clamp(const TorchCall& call) {
  const bool only_upper = call.function == "clamp_max";
  Symbol value = call.get(0, "input");
  if (const Symbol* lower = only_upper ? nullptr : call.find(1, "min"))
    value = pointwise("wf_max({0}, {1})", {value, *lower});
  if (const Symbol* upper = call.find(only_upper ? 1 : 2, "max"))
    value = pointwise("-wf_max(-{0}, -{1})", {value, *upper});
  return value;
}

Symbol TorchOps::where(const TorchCall& call) {
  const auto is_mask = [&](const Symbol& symbol) { return formula_.nodes[node_of(symbol)].code.ends_with(kAsMask); };
  // As a method, it takes the condition second.
  const std::size_t condition = is_mask(call.get(0, "condition")) ? 0 : 1;
  require(is_mask(call.get(condition, "condition")), "its where does not follow a comparison");
  return pointwise("{0} != 0.0f ? {1} : {2}",
                   {call.get(condition, "condition"), call.get(1 - condition, "input"), call.get(2, "other")});
}

Symbol TorchOps::composite_call(const TorchCall& call) {
  const std::string& function = call.function;
  const Symbol& first = call.get(0, "input");
  if (among(function, {"layer_norm", "rms_norm"})) return normalise(call, function == "layer_norm");
  if (among(function, {"sum", "mean", "amax", "max", "var"})) return reduction_call(call);
  if (among(function, {"clamp", "clip", "clamp_min", "clamp_max"})) return clamp(call);
  if (function == "where") return where(call);
  if (among(function, {"softmax", "log_softmax"})) {
    require_last_axis(call.get(1, "dim"));
    const Symbol largest = reduce(Node::Kind::kMax, first);
    const Symbol raised = pointwise("wf_exp({0} - {1})", {first, largest});
    const Symbol total = reduce(Node::Kind::kSum, raised);
    if (function == "softmax") return binary("*", raised, binary("/", Symbol::of_number(1), total));
    return pointwise("{0} - {1} - {2}", {first, largest, pointwise("wf_log({0})", {total})});
  }
  if (function == "gelu") {
    const Symbol* form = call.find(1, "approximate");
    if (form == nullptr || form->name == "\"none")
      return pointwise("0.5f * {0} * (1.0f + wf_erf(0.70710678f * {0}))", {first});
    return pointwise("0.5f * {0} * (1.0f + wf_tanh(0.79788456f * ({0} + 0.044715f * {0} * {0} * {0})))", {first});
  }
  require(function == "linear", "it calls {}", function);
  const Symbol result = product(first, attribute(call.get(1, "weight"), "T"));
  const Symbol* bias = call.find(2, "bias");
  return bias != nullptr ? binary("+", result, *bias) : result;
}

Symbol TorchOps::call(const TorchCall& call) {
  static const std::map<std::string, std::string> operators = {
      {"add", "+"}, {"sub", "-"}, {"mul", "*"}, {"div", "/"}, {"pow", "**"}, {"matmul", "@"}, {"mm", "@"}};
  const std::string& function = call.function;
  require(!call.arguments.empty(), "it calls {}", function);
  const Symbol& first = call.arguments.front();
  if (among(function, {"to", "float", "half", "bfloat16", "type_as", "contiguous", "clone", "detach"})) {
    require_float_cast(call);
    return first;
  }
  if (function == "t") return attribute(first, "T");
  if (function == "sqrt" && first.kind == Kind::kNumber) return Symbol::of_number(std::sqrt(first.number));
  if (unary_functions().contains(function)) return pointwise(unary_functions().at(function), {first});
  if (function == "maximum") return pointwise("wf_max({0}, {1})", {first, call.get(1, "other")});
  if (function == "minimum") return pointwise("-wf_max(-{0}, -{1})", {first, call.get(1, "other")});
  if (!operators.contains(function)) return composite_call(call);
  require(call.arguments.size() == 2 && call.keywords.empty(), "it calls {} with options", function);
  return binary(operators.at(function), first, call.arguments[1]);
}

Formula TorchOps::finish(const Symbol& returned) {
  for (const Symbol& output : returned.kind == Kind::kTuple ? returned.items : std::vector{returned}) {
    formula_.outputs.push_back(node_of(output));
  }
  require(formula_.outputs.size() == definition_.outputs.size(), "it does not return its outputs");
  require(formula_.left < 0 || formula_.reductions.empty(), "it has both a matrix product and a reduction");
  return formula_;
}

}  // namespace wd::forge
