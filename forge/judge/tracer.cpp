#include "forge/judge/tracer.h"

#include <nlohmann/json.hpp>

#include <algorithm>

#include "base/error.h"
#include "forge/judge/reference.h"
#include "forge/judge/tools.h"
#include "forge/problem/expression.h"
#include "forge/system/text.h"

namespace wd::forge {
namespace {

// Each axis that may vary gets a size of its own, other than 1 and a multiple of what a reference may split off.
Json probe_shapes(const Problem& problem, int probe) {
  constexpr std::int64_t kMultiple = 16;
  const Definition& definition = problem.definition;
  Workload sized = problem.workloads.at(0);
  std::int64_t factor = 3 + 2 * probe;
  for (const Axis& axis : definition.axes) {
    const auto overrides = [&](const Workload& workload) { return workload.axes.at(axis.name) != axis.value; };
    if (axis.kind == Axis::Kind::kExpr) continue;
    if (axis.kind == Axis::Kind::kConst && std::ranges::none_of(problem.workloads, overrides)) continue;
    sized.axes[axis.name] = kMultiple * std::exchange(factor, factor + 4);
  }
  for (const Axis& axis : definition.axes) {
    if (axis.kind != Axis::Kind::kExpr) continue;
    sized.axes[axis.name] = static_cast<std::int64_t>(evaluate(axis.expression, sized.axes));
  }
  Json shapes;
  for (const TensorSpec& tensor : definition.inputs) shapes["inputs"][tensor.name] = shape_of(tensor, sized);
  for (const TensorSpec& tensor : definition.outputs) shapes["outputs"][tensor.name] = shape_of(tensor, sized);
  return shapes;
}

Json request_for(const Problem& problem) {
  return {{"step", "trace"},
          {"digest", sha256(problem.definition.reference)},
          {"definition", Json::parse(problem.definition.json)},
          {"shapes", Json::array({probe_shapes(problem, 0), probe_shapes(problem, 1)})}};
}

fs::path cache_entry(const Json& request) {
  std::string identity = find_python().abi + dump(request);
  for (const char* script : {"tracing.py", "lowering.py", "layout.py", "values.py"}) {
    identity += read_file(runtime_dir() / script);
  }
  return default_cache_dir() / "traces" / sha256(identity);
}

}  // namespace

Tracer::Tracer() = default;
Tracer::~Tracer() = default;

std::string Tracer::ask(const Json& request, const std::stop_token& stop) {
  const fs::path entry = cache_entry(request);
  if (fs::exists(entry)) return read_file(entry);
  if (!reference_ || !reference_->healthy()) {
    JudgeOptions options;
    options.stop = stop;
    reference_ = std::make_unique<Reference>(options);
  }
  reference_->await_start();
  try {
    const Field answer = reference_->trace(request);
    // An exception may come of a package that is installed later.
    if (!answer["raised"]) write_file(entry, answer.json());
    return answer.json();
  } catch (const Refusal& refusal) {
    return dump({{"misfit", "it cannot be loaded: " + split(trim(refusal.what()), '\n').back()}});
  }
}

Field Tracer::trace(const Problem& problem, const std::stop_token& stop) {
  const std::lock_guard lock(mutex_);
  if (!answers_.contains(problem.digest)) answers_.emplace(problem.digest, ask(request_for(problem), stop));
  Field answer = Field::parse(answers_.at(problem.digest), "the reference's trace");
  if (const Field misfit = answer["misfit"]) fail(ErrorKind::kUnsupported, "{}", printable(misfit.text()));
  return answer;
}

void Tracer::rest() {
  const std::lock_guard lock(mutex_);
  reference_.reset();
}

}  // namespace wd::forge
