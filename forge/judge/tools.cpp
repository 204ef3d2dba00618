#include "forge/judge/tools.h"

#include "base/error.h"
#include "forge/problem/json.h"
#include "forge/system/sandbox.h"
#include "forge/system/text.h"

namespace wd::forge {
namespace {

ProcessResult ask(std::vector<std::string> argv) {
  ProcessSpec spec;
  spec.argv = std::move(argv);
  spec.environment = plain_environment("/nonexistent");
  spec.timeout_seconds = 120;
  return run_process(spec);
}

std::vector<fs::path> existing_paths(const Field& list) {
  std::vector<fs::path> paths;
  for (const std::string& path : list.texts()) {
    if (access(path.c_str(), R_OK) == 0) paths.emplace_back(path);
  }
  return paths;
}

std::optional<Python> probe_python(const std::string& name) {
  if (!find_program(name)) return std::nullopt;
  const ProcessResult result = ask({name, "-B", runtime_dir() / "probe.py"});
  if (!result.ok()) return std::nullopt;
  const Field facts = Field::parse(split(trim(result.out), '\n').back(), name);
  Python python;
  python.executable = facts["executable"].text();
  python.folders = existing_paths(facts["folders"]);
  python.includes = existing_paths(facts["includes"]);
  python.libraries = existing_paths(facts["libraries"]);
  python.cupti = existing_paths(facts["cupti"]);
  python.cute_runtime = existing_paths(facts["cute_runtime"]);
  python.tvm_ffi = existing_paths(facts["tvm_ffi"]);
  python.abi = facts["abi"].text();
  python.cuda = facts["cuda"].boolean_or(false);
  return python;
}

Python choose_python() {
  if (const std::string chosen = variable("WARPFORGE_PYTHON"); !chosen.empty()) {
    if (std::optional<Python> python = probe_python(chosen)) return *python;
    fail(ErrorKind::kUnsupported, "WARPFORGE_PYTHON={} is not a Python with torch", chosen);
  }
  std::vector<fs::path> names = fetched_places("python/bin/python");
  names.insert(names.end(), {"python3", "python"});
  const bool has_gpu = fs::exists("/dev/nvidiactl");
  std::optional<Python> without_cuda;
  for (const fs::path& name : names) {
    const std::optional<Python> python = probe_python(name);
    if (python && (python->cuda || !has_gpu)) return *python;
    if (!without_cuda) without_cuda = python;
  }
  if (without_cuda) return *without_cuda;
  fail(ErrorKind::kUnsupported, "references need a Python with torch and numpy: install them, or set WARPFORGE_PYTHON");
}

std::optional<fs::path> first_program(const std::vector<std::string>& names) {
  for (const std::string& name : names) {
    if (auto program = find_program(name)) return program;
  }
  return std::nullopt;
}

Compiler describe_compiler(const fs::path& program) {
  return {program, fs::canonical(program).parent_path().parent_path(), ask({program, "--version"}).out};
}

std::optional<fs::path> nvcc_program() {
  return first_program({variable("CUDA_HOME") + "/bin/nvcc", "nvcc", "/usr/local/cuda/bin/nvcc"});
}

}  // namespace

const Python& find_python() {
  static const Python python = choose_python();
  return python;
}

const Compiler& find_cxx() {
  static const Compiler compiler = [] {
    const std::optional<fs::path> program = first_program({variable("CXX"), "g++", "c++"});
    if (!program) fail(ErrorKind::kUnsupported, "there is no C++ compiler: install g++, or set CXX");
    // A ccache link would only miss: each build has a home folder of its own.
    const bool is_ccache = fs::canonical(*program).filename() == "ccache";
    return describe_compiler(is_ccache ? "/usr/bin" / program->filename() : *program);
  }();
  return compiler;
}

const Compiler& find_nvcc() {
  static const Compiler compiler = [] {
    const std::optional<fs::path> program = nvcc_program();
    if (!program) fail(ErrorKind::kUnsupported, "there is no nvcc: install the CUDA toolkit, or set CUDA_HOME");
    return describe_compiler(fs::canonical(*program));
  }();
  return compiler;
}

fs::path find_cuda_root() { return nvcc_program() ? find_nvcc().root : fs::path(); }

fs::path find_cupti() {
  if (!find_python().cupti.empty()) return find_python().cupti.front();
  if (!nvcc_program()) return {};
  for (const char* folder : {"lib64", "lib", "extras/CUPTI/lib64"}) {
    const fs::path library = find_nvcc().root / folder / "libcupti.so";
    if (fs::exists(library)) return fs::canonical(library);
  }
  return {};
}

}  // namespace wd::forge
