// A problem folder: SOL-ExecBench's definition.json and workload.jsonl, and an optional warpforge.json.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "forge/problem/dtype.h"
#include "forge/problem/solution.h"
#include "forge/system/files.h"

namespace wd::forge {

using AxisValues = std::map<std::string, std::int64_t>;
using Shape = std::vector<std::int64_t>;

struct Axis {
  enum class Kind : std::uint8_t { kConst, kVar, kExpr };
  std::string name;
  Kind kind = Kind::kVar;
  std::int64_t value = 0;  // kConst
  std::string expression;  // kExpr
};

struct TensorSpec {
  std::string name;
  DType dtype = DType::kFloat32;
  bool scalar = false;             // "shape": null
  std::vector<std::string> shape;  // axis names or literal numbers
};

struct Definition {
  std::string name;
  std::string op_type;
  std::string description;
  std::vector<Axis> axes;
  std::vector<TensorSpec> inputs;  // in argument order
  std::vector<TensorSpec> outputs;
  std::string reference;  // Python source with `run`
  std::string custom_inputs_entrypoint;
  std::string json;  // the whole file
};

struct Tolerance {
  double max_atol = 1e-2;
  double max_rtol = 1e-2;
  double required_matched_ratio = 0.99;
  std::optional<double> max_error_cap;
  bool allow_negative_inf = false;
};

struct InputSource {
  enum class Kind : std::uint8_t { kRandom, kScalar, kSafetensors, kCustom };
  Kind kind = Kind::kRandom;
  std::string path;  // kSafetensors, as written
  std::string tensor_key;
  std::string digest = {};  // of the file; empty if it is missing
};

struct Workload {
  std::string uuid;
  int line = 0;                     // in workload.jsonl
  AxisValues axes;                  // every axis: const, var and expr
  std::vector<InputSource> inputs;  // one for each of the definition's
  Tolerance tolerance;
  std::string json;  // the workload as written, unwrapped, on one line
};

// warpforge.json.
struct Rules {
  std::optional<Solution> baseline;  // the problem's own
  bool eager_baseline = false;       // "baseline": "eager", the reference as written
  std::string bytes;                 // expressions over the axes; empty: derived from the reference
  std::string flops;
  bool allow_lower_precision = false;
};

struct Problem {
  fs::path directory;
  fs::path workload_file;
  Definition definition;
  std::vector<Workload> workloads;
  Rules rules;
  std::string digest;  // changes with the definition, the workloads, their data files or the rules
};

// Throws wd::Error, naming the file, line and field. A missing data file is left to require_data.
Problem load_problem(const fs::path& directory);

// The same problem with the workloads of held_out.jsonl, which no worker is shown.
inline constexpr const char* kHeldOutFile = "held_out.jsonl";
Problem load_held_out(const fs::path& directory);

// The `share` of warpforge.json: how much of its model's time the problem takes, or 1. It is no part of the digest.
double share_of(const fs::path& directory);

// Every folder at or under `root` that holds a definition.json, sorted.
std::vector<fs::path> find_problems(const fs::path& root);

// Where a safetensors input is, looking in the problem's folder and those above it. Throws, naming it, if missing.
fs::path data_file(const Problem& problem, const Workload& workload, const InputSource& input);
void require_data(const Problem& problem);

// Writes a copy that needs nothing outside `directory`, data files included.
void copy_problem(const Problem& problem, const fs::path& directory);

Shape shape_of(const TensorSpec& tensor, const Workload& workload);

// The variable axes: "M=6 N=128".
std::string describe(const Definition& definition, const Workload& workload);

}  // namespace wd::forge
