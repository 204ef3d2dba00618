#include "forge/problem/problem.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "base/error.h"
#include "forge/problem/expression.h"
#include "forge/problem/json.h"
#include "forge/runner/warpforge.h"
#include "forge/system/text.h"

namespace wd::forge {
namespace {

constexpr double kMaxElements = 0x1p40;

bool is_literal(const std::string& extent) {
  return extent.size() <= 15 && extent.find_first_not_of("0123456789") == std::string::npos;
}

template <class Named>
const Named* find_named(const std::vector<Named>& list, const std::string& name) {
  const auto found = std::find_if(list.begin(), list.end(), [&](const Named& item) { return item.name == name; });
  return found == list.end() ? nullptr : &*found;
}

// A misspelt key must not mean the default.
void reject_unknown(const Field& object, const std::vector<std::string>& known) {
  if (!object) return;
  for (const Field& member : object.members()) {
    if (std::ranges::count(known, member.key()) == 0)
      member.reject("no such setting; expected one of " + join(known, ", "));
  }
}

Axis read_axis(const Field& field) {
  Axis axis;
  axis.name = field.key();
  const std::string type = field["type"].text();
  if (type == "const") {
    axis.kind = Axis::Kind::kConst;
    axis.value = field["value"].count();
  } else if (type == "expr") {
    axis.kind = Axis::Kind::kExpr;
    axis.expression = field["expression"].name();
  } else if (type != "var") {
    field["type"].reject(fmt::format("expected const, var or expr, found \"{}\"", type));
  }
  return axis;
}

TensorSpec read_tensor(const Field& field, const std::vector<Axis>& axes) {
  const std::optional<DType> dtype = parse_dtype(field["dtype"].text());
  if (!dtype) field["dtype"].reject(fmt::format("unknown dtype {}", field["dtype"].json()));
  const Field shape = field["shape"];
  TensorSpec tensor{field.key(), *dtype, shape.exists() && !shape, {}};
  if (tensor.scalar) return tensor;
  const std::vector<Field> extents = shape.items();
  if (extents.size() > WF_MAX_RANK) shape.reject(fmt::format("more than {} dimensions", int{WF_MAX_RANK}));
  for (const Field& item : extents) {
    const std::string extent = item.text_or_number();
    if (!is_literal(extent) && find_named(axes, extent) == nullptr) {
      item.reject(fmt::format("\"{}\" is not an axis", extent));
    }
    tensor.shape.push_back(extent);
  }
  return tensor;
}

Definition read_definition(const Field& root) {
  Definition definition;
  definition.name = root["name"].name();
  definition.op_type = root["op_type"].text_or("");
  definition.description = root["description"].text_or("");
  for (const Field& axis : root["axes"].members()) definition.axes.push_back(read_axis(axis));
  for (const Field& input : root["inputs"].members()) definition.inputs.push_back(read_tensor(input, definition.axes));
  for (const Field& output : root["outputs"].members()) {
    if (find_named(definition.inputs, output.key()) != nullptr) output.reject("an input has the same name");
    definition.outputs.push_back(read_tensor(output, definition.axes));
  }
  if (definition.outputs.empty()) root["outputs"].reject("there must be at least one");
  definition.reference = root["reference"].name();
  if (!contains(definition.reference, "def run")) root["reference"].reject("defines no function `run`");
  definition.custom_inputs_entrypoint = root["custom_inputs_entrypoint"].text_or("");
  definition.json = root.json();
  return definition;
}

double evaluate_field(const Field& field, const AxisValues& axes, int workload_line) {
  const std::string expression = field.text_or_number();
  double value = 0;
  try {
    value = evaluate(expression, axes);
  } catch (const Error& error) {
    field.reject(fmt::format("{} (for the workload on line {})", error.what(), workload_line));
  }
  if (value < 0) field.reject(fmt::format("comes to {} for the workload on line {}", value, workload_line));
  return value;
}

AxisValues read_axes(const Field& given, const Definition& definition, const Field& declared) {
  AxisValues values;
  for (const Field& axis : given.members()) {
    if (find_named(definition.axes, axis.key()) == nullptr) axis.reject("the definition has no such axis");
    values[axis.key()] = axis.count();
  }
  for (const Axis& axis : definition.axes) {
    if (axis.kind == Axis::Kind::kVar) values[axis.name] = given[axis.name].count();
    // As in NVIDIA's evaluator, a workload's value wins over a constant.
    if (axis.kind == Axis::Kind::kConst) values.emplace(axis.name, axis.value);
  }
  for (const Axis& axis : definition.axes) {
    if (axis.kind != Axis::Kind::kExpr) continue;
    const Field expression = declared[axis.name]["expression"];
    const double value = evaluate_field(expression, values, given.line());
    if (value != std::floor(value) || value > 0x1p53) {
      expression.reject(fmt::format("comes to {} for the workload on line {}: not a size", value, given.line()));
    }
    values[axis.name] = static_cast<std::int64_t>(value);
  }
  return values;
}

InputSource read_input(const Field& field, const Definition& definition) {
  const std::string type = field ? field["type"].text() : "random";
  InputSource source;
  if (type == "safetensors") return {InputSource::Kind::kSafetensors, field["path"].name(), field["tensor_key"].name()};
  if (type == "scalar") {
    source.kind = InputSource::Kind::kScalar;
    if (!field["value"].is_boolean()) static_cast<void>(field["value"].number());
  } else if (type == "custom") {
    source.kind = InputSource::Kind::kCustom;
    if (definition.custom_inputs_entrypoint.empty()) field.reject("the definition has no custom_inputs_entrypoint");
  } else if (type != "random") {
    field["type"].reject(fmt::format("expected random, scalar, safetensors or custom, found \"{}\"", type));
  }
  return source;
}

double read_limit(const Field& field, double fallback) {
  const double value = field.number_or(fallback);
  if (value < 0) field.reject("must not be negative");
  return value;
}

// NVIDIA's evaluator ignores the common misspelling required_match_ratio. So does this, to give the same verdicts.
Tolerance read_tolerance(const Field& field, bool flashinfer) {
  reject_unknown(field, {"max_atol", "max_rtol", "required_matched_ratio", "max_error_cap", "allow_negative_inf",
                         "required_match_ratio"});
  Tolerance tolerance;
  tolerance.max_atol = read_limit(field["max_atol"], tolerance.max_atol);
  tolerance.max_rtol = read_limit(field["max_rtol"], tolerance.max_rtol);
  const Field ratio = field["required_matched_ratio"];
  tolerance.required_matched_ratio = read_limit(ratio, tolerance.required_matched_ratio);
  if (tolerance.required_matched_ratio > 1) ratio.reject("must be at most 1");
  if (field["max_error_cap"]) tolerance.max_error_cap = read_limit(field["max_error_cap"], 0);
  // FlashInfer's files have no tolerance, and its attention gives -inf for a row that sees no key.
  tolerance.allow_negative_inf = field["allow_negative_inf"].boolean_or(flashinfer);
  return tolerance;
}

void check_sizes(const std::vector<TensorSpec>& tensors, const Workload& workload, const Field& axes) {
  for (const TensorSpec& tensor : tensors) {
    double elements = 1;
    for (const std::int64_t extent : shape_of(tensor, workload)) elements *= std::max(1.0, static_cast<double>(extent));
    if (elements > kMaxElements) axes.reject(fmt::format("\"{}\" would have more than 2^40 elements", tensor.name));
  }
}

Workload read_workload(const Field& field, bool wrapped, const Definition& definition, const Field& declared_axes) {
  reject_unknown(field, {"uuid", "axes", "inputs", "tolerance"});
  Workload workload;
  workload.uuid = field["uuid"].name();
  workload.line = field.line();
  workload.axes = read_axes(field["axes"], definition, declared_axes);
  for (const Field& input : field["inputs"].members()) {
    if (find_named(definition.inputs, input.key()) == nullptr) input.reject("the definition has no such input");
  }
  for (const TensorSpec& input : definition.inputs) {
    workload.inputs.push_back(read_input(field["inputs"][input.name], definition));
  }
  workload.tolerance = read_tolerance(field["tolerance"], wrapped);
  workload.json = field.json();
  check_sizes(definition.inputs, workload, field["axes"]);
  check_sizes(definition.outputs, workload, field["axes"]);
  return workload;
}

std::string read_amount(const Field& field, const Problem& problem) {
  if (!field) return "";
  for (const Workload& workload : problem.workloads) evaluate_field(field, workload.axes, workload.line);
  return field.text_or_number();
}

double read_share(const Field& field) {
  const double share = field.number_or(1);
  if (share <= 0 || share > 1) field.reject("must be over 0 and at most 1");
  return share;
}

// Only the Python package reads these: the inputs that stand for a module's parameters and buffers.
void check_weights(const Field& field, const Definition& definition) {
  if (!field) return;
  for (const Field& weight : field.members()) {
    if (find_named(definition.inputs, weight.key()) == nullptr) weight.reject("the definition has no such input");
    static_cast<void>(weight.name());
  }
}

Rules read_rules(const Field& root, const Problem& problem) {
  if (root["version"].count() != 1) root["version"].reject("only version 1 is known");
  reject_unknown(root, {"version", "baseline", "bytes", "flops", "allow_lower_precision", "share", "weights"});
  read_share(root["share"]);
  check_weights(root["weights"], problem.definition);
  Rules rules;
  const std::string baseline = root["baseline"].text_or("");
  rules.eager_baseline = baseline == "eager";
  if (!baseline.empty() && !rules.eager_baseline) {
    if (!stays_inside(baseline)) root["baseline"].reject("must be \"eager\" or a file in the problem's folder");
    rules.baseline = load_solution(problem.directory / baseline, problem.definition);
  }
  rules.bytes = read_amount(root["bytes"], problem);
  rules.flops = read_amount(root["flops"], problem);
  rules.allow_lower_precision = root["allow_lower_precision"].boolean_or(false);
  return rules;
}

Field parse_file(const fs::path& path) { return Field::parse(read_text(path), path.string()); }

// The path without a root or dots.
fs::path plain_parts(const fs::path& path) {
  fs::path plain;
  for (const fs::path& part : path.relative_path()) {
    if (part != "." && part != "..") plain /= part;
  }
  return plain;
}

// Paths are written from the root of a data set, which may be any folder above, or may itself have been renamed.
std::optional<fs::path> find_data(const Problem& problem, const InputSource& input) {
  const fs::path start = fs::canonical(problem.directory);
  if (fs::is_regular_file(start / input.path)) return start / input.path;
  for (fs::path tail = plain_parts(input.path); !tail.empty(); tail = tail.lexically_relative(*tail.begin())) {
    for (fs::path root = start; root.has_relative_path(); root = root.parent_path()) {
      if (fs::is_regular_file(root / tail)) return root / tail;
    }
    if (!tail.has_parent_path()) break;
  }
  return std::nullopt;
}

// Gives each data file its digest, and returns them all.
std::string digest_data(Problem& problem) {
  std::map<fs::path, std::string> digests;
  std::string all;
  for (Workload& workload : problem.workloads) {
    for (InputSource& input : workload.inputs) {
      const auto file = input.kind == InputSource::Kind::kSafetensors ? find_data(problem, input) : std::nullopt;
      if (!file) continue;
      if (!digests.contains(*file)) digests[*file] = sha256_of_file(*file);
      all += input.digest = digests[*file];
    }
  }
  return all;
}

Problem load_with(const fs::path& directory, const char* workload_file) {
  if (!fs::is_directory(directory)) fail(ErrorKind::kBadFile, "{}: not a problem folder", directory.string());
  Problem problem;
  problem.directory = directory;
  const Field definition = parse_file(directory / "definition.json");
  problem.definition = read_definition(definition);
  std::string identity = problem.definition.json;

  const fs::path workloads = problem.workload_file = directory / workload_file;
  std::map<std::string, int> lines;  // by uuid
  for (const Field& line : Field::parse_lines(read_text(workloads), workloads.string())) {
    const bool wrapped = line["workload"].exists();
    const Field field = wrapped ? line["workload"] : line;
    problem.workloads.push_back(read_workload(field, wrapped, problem.definition, definition["axes"]));
    const auto [first, is_new] = lines.emplace(problem.workloads.back().uuid, problem.workloads.back().line);
    if (!is_new) field["uuid"].reject(fmt::format("line {} has the same", first->second));
    identity += line.json();
  }
  if (problem.workloads.empty()) fail(ErrorKind::kBadFile, "{}: there are no workloads", workloads.string());

  if (fs::exists(directory / "warpforge.json")) {
    const Field rules = parse_file(directory / "warpforge.json");
    problem.rules = read_rules(rules, problem);
    // A share differs with every profile, and changes no verdict.
    identity += rules.json_without("share") + (problem.rules.baseline ? digest_of(*problem.rules.baseline) : "");
  }
  problem.digest = sha256(identity + digest_data(problem));
  return problem;
}

}  // namespace

Problem load_problem(const fs::path& directory) { return load_with(directory, "workload.jsonl"); }

Problem load_held_out(const fs::path& directory) { return load_with(directory, kHeldOutFile); }

double share_of(const fs::path& directory) {
  const fs::path rules = directory / "warpforge.json";
  return fs::exists(rules) ? read_share(parse_file(rules)["share"]) : 1;
}

std::vector<fs::path> find_problems(const fs::path& root) {
  if (!fs::is_directory(root)) fail(ErrorKind::kBadFile, "{}: no such folder", root.string());
  if (fs::exists(root / "definition.json")) return {root};
  std::vector<fs::path> folders;
  for (const auto& entry : fs::recursive_directory_iterator(root, fs::directory_options::skip_permission_denied)) {
    std::error_code unreadable;
    if (fs::exists(entry.path() / "definition.json", unreadable)) folders.push_back(entry.path());
  }
  std::sort(folders.begin(), folders.end());
  return folders;
}

fs::path data_file(const Problem& problem, const Workload& workload, const InputSource& input) {
  if (std::optional<fs::path> file = find_data(problem, input)) return *file;
  fail(ErrorKind::kBadFile, "{}:{}: the data file {} is not in the problem's folder or any above it",
       problem.workload_file.string(), workload.line, input.path);
}

void require_data(const Problem& problem) {
  for (const Workload& workload : problem.workloads) {
    for (const InputSource& input : workload.inputs) {
      if (input.kind == InputSource::Kind::kSafetensors) data_file(problem, workload, input);
    }
  }
}

void copy_problem(const Problem& problem, const fs::path& directory) {
  const auto copy = [&](const fs::path& from, const fs::path& name) {
    fs::create_directories((directory / name).parent_path());
    fs::copy_file(from, directory / name, fs::copy_options::overwrite_existing);
    fs::permissions(directory / name, fs::perms::owner_write, fs::perm_options::add);
  };
  std::set<std::string> copied;
  for (const Workload& workload : problem.workloads) {
    for (const InputSource& input : workload.inputs) {
      if (input.kind != InputSource::Kind::kSafetensors || !copied.insert(input.path).second) continue;
      copy(data_file(problem, workload, input), plain_parts(input.path));
    }
  }
  const fs::path rules = problem.directory / "warpforge.json";
  if (fs::exists(rules)) copy(rules, "warpforge.json");
  if (problem.rules.baseline) {
    const std::string baseline = parse_file(rules)["baseline"].text();
    copy(problem.directory / baseline, baseline);
    // A bare source's headers lie beside it, and a solution.json holds its own.
    const fs::path folder = fs::path(baseline).parent_path();
    for (const Source& source : problem.rules.baseline->sources) {
      if (!baseline.ends_with(".json")) write_file(directory / folder / source.path, source.content);
    }
  }
  copy(problem.workload_file, "workload.jsonl");
  copy(problem.directory / "definition.json", "definition.json");
}

Shape shape_of(const TensorSpec& tensor, const Workload& workload) {
  Shape shape;
  for (const std::string& extent : tensor.shape) {
    shape.push_back(is_literal(extent) ? std::stoll(extent) : workload.axes.at(extent));
  }
  return shape;
}

std::string describe(const Definition& definition, const Workload& workload) {
  std::vector<std::string> parts;
  for (const Axis& axis : definition.axes) {
    if (axis.kind == Axis::Kind::kVar) parts.push_back(fmt::format("{}={}", axis.name, workload.axes.at(axis.name)));
  }
  return join(parts, " ");
}

}  // namespace wd::forge
