// A candidate: SOL-ExecBench's solution.json, with the language "cpp" and the binding "c" added; or FlashInfer-Bench's.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "forge/system/files.h"

namespace wd::forge {

struct Definition;

struct Source {
  std::string path;
  std::string content;
};

enum class Binding : std::uint8_t {
  kPython,  // pytorch, triton, cute_dsl, cutile, cudnn_frontend
  kTorch,   // a pybind11 module that takes torch tensors
  kTvmFfi,  // a library that exports its function through TVM-FFI, as FlashInfer-Bench's do
  kC,       // the plain entry point of runner/warpforge.h
};

struct Solution {
  std::string name;
  std::string definition;
  std::string author;
  std::string description;
  std::vector<std::string> languages;
  std::vector<std::string> target_hardware = {"LOCAL"};
  std::vector<std::string> dependencies;
  std::string entry_file;
  std::string entry_function = "run";
  Binding binding = Binding::kPython;
  bool destination_passing = true;
  std::vector<std::string> cflags;
  std::vector<std::string> cuda_cflags;
  std::vector<std::string> ld_flags;
  std::vector<Source> sources;

  [[nodiscard]] bool uses(std::string_view language) const;
  [[nodiscard]] bool needs_gpu() const;
  // The language that a report names: the first that is not pytorch.
  [[nodiscard]] std::string language() const;
};

// These three throw wd::Error, naming the cause, for a malformed solution or a source path that leaves its folder.
// `origin` names the text in errors.
Solution parse_solution(const std::string& json, const std::string& origin);
// A bare .cu, .cpp or .py source with the entry point `run`. Language, binding and calling style are read off it.
Solution solution_from_source(Source source, const Definition& definition);
// A solution.json or a bare source file with the headers beside it that it includes.
Solution load_solution(const fs::path& path, const Definition& definition);

// Whether this is NAME.py, beside a NAME.cpp that includes the NAME.h which it exports. The two are one solution in
// CuTe DSL, which is loaded by the .cpp file.
bool is_exported_ahead(const fs::path& script);

void validate(const Solution& solution);
Solution reference_solution(const Definition& definition);
std::string to_json(const Solution& solution);

// Equal for solutions that build and run the same, whatever their names and descriptions.
std::string digest_of(const Solution& solution);

}  // namespace wd::forge
