#include "forge/judge/recipe.h"

#include <algorithm>
#include <set>

#include "base/error.h"
#include "forge/judge/compiler.h"
#include "forge/judge/policy.h"
#include "forge/judge/tools.h"
#include "forge/system/process.h"
#include "forge/system/text.h"

namespace wd::forge {
namespace {

constexpr const char* kSyntaxCheck = R"(import sys
sys.tracebacklimit = 0
for path in sys.argv[1:]:
    compile(open(path, "rb").read(), path, "exec"))";

// The candidate has a CUDA runtime of its own, so only code linked into it can see a failed launch.
constexpr const char* kLaunchCheck = R"(extern "C" {
int cudaGetLastError();
const char* cudaGetErrorString(int);
const char* wf_launch_error() {
  const int error = cudaGetLastError();
  return error != 0 ? cudaGetErrorString(error) : nullptr;
}
})";

Words operator+(Words words, const Words& more) {
  words.insert(words.end(), more.begin(), more.end());
  return words;
}

Recipe python_recipe(const Solution& solution) {
  const Python& python = find_python();
  Words check = {python.executable, "-I", "-S", "-c", kSyntaxCheck};
  for (const Source& source : solution.sources) {
    if (source.path.ends_with(".py")) check.push_back("src/" + source.path);
  }
  Recipe recipe;
  recipe.compile = {check};
  recipe.readable = python.folders;
  recipe.toolchain = python.abi;
  return recipe;
}

// What the compile and link commands need for one toolkit or library.
struct Flags {
  Words compile;
  Words link;
};

void add_cuda(const Solution& solution, Flags& flags, Recipe& recipe) {
  const fs::path& root = find_nvcc().root;
  recipe.readable.push_back(root);
  recipe.toolchain += find_nvcc().version;
  for (const fs::path& base : {root, root / "targets/x86_64-linux", root / "targets/sbsa-linux"}) {
    if (!fs::exists(base / "include/cuda_runtime.h")) continue;
    flags.compile = flags.compile + Words{"-I", base / "include", "-I", base / "include/cccl"};
    for (const char* folder : {"lib64", "lib"}) {
      flags.link = flags.link + Words{"-L", base / folder, "-Wl,-rpath," + (base / folder).string()};
    }
  }
  if (declares(solution, "cutlass")) {
    const fs::path cutlass = variable("CUTLASS_DIR").empty() ? "/usr/local/cutlass" : variable("CUTLASS_DIR");
    recipe.readable.push_back(cutlass);
    flags.compile = flags.compile + Words{"-I", cutlass / "include", "-I", cutlass / "tools/util/include"};
  }
  if (declares(solution, "cublas")) flags.link = flags.link + Words{"-lcublas", "-lcublasLt"};
  if (declares(solution, "cudnn")) flags.link.emplace_back("-lcudnn");
  if (solution.binding == Binding::kC) {
    recipe.extra_files.push_back({"launch_check.cpp", kLaunchCheck});
    flags.link = Words{"-fPIC", "launch_check.cpp"} + flags.link;
  }
  flags.link = flags.link + Words{"-lcudart_static", "-ldl", "-lrt"};
}

void add_torch(bool cuda, Flags& flags, Recipe& recipe) {
  const Python& python = find_python();
  recipe.readable.insert(recipe.readable.end(), python.folders.begin(), python.folders.end());
  // The module name that NVIDIA's evaluator gives.
  flags.compile = flags.compile + Words{"-DTORCH_EXTENSION_NAME=benchmark_kernel", "-DTORCH_API_INCLUDE_EXTENSION_H"};
  for (const fs::path& folder : python.includes) {
    // Naming this one breaks the standard library's #include_next.
    if (folder != "/usr/include") flags.compile = flags.compile + Words{"-isystem", folder};
  }
  for (const fs::path& folder : python.libraries) flags.link = flags.link + Words{"-L", folder};
  flags.link = flags.link + Words{"-lc10", "-ltorch", "-ltorch_cpu", "-ltorch_python"};
  if (cuda) flags.link = flags.link + Words{"-lc10_cuda", "-ltorch_cuda"};
}

// FlashInfer-Bench's default binding.
void add_tvm_ffi(Flags& flags, Recipe& recipe) {
  const Python& python = find_python();
  if (python.tvm_ffi.empty()) {
    fail(ErrorKind::kUnsupported, "{} has no TVM-FFI: install apache-tvm-ffi", python.executable.string());
  }
  const fs::path& package = python.tvm_ffi.front();
  recipe.readable.push_back(package);
  recipe.toolchain += sha256_of_file(package / "lib/libtvm_ffi.so");
  flags.compile = flags.compile + Words{"-I", package / "include"};
  flags.link = flags.link + Words{"-L", package / "lib", "-ltvm_ffi"};
}

// The paths of the #include <FOLDER/...> lines.
std::set<fs::path> included_from_folders(const Solution& solution) {
  std::set<fs::path> headers;
  for (const Source& source : solution.sources) {
    for (const std::string& line : split(source.content, '\n')) {
      const std::size_t start = line.find('<') + 1;
      if (trim(line.substr(0, start)) != "#include <") continue;
      const fs::path header = line.substr(start, line.find('>') - start);
      if (header.has_parent_path() && stays_inside(header)) headers.insert(header);
    }
  }
  return headers;
}

// A source that includes <NAME/...> gets the libNAME.so on LD_LIBRARY_PATH, and the include/ beside that folder.
void add_installed_libraries(const Solution& solution, Flags& flags, Recipe& recipe) {
  for (const fs::path& header : included_from_folders(solution)) {
    const std::string name = *header.begin();
    for (const fs::path folder : split(variable("LD_LIBRARY_PATH"), ':')) {
      const fs::path headers = (folder / "../include").lexically_normal();
      if (folder.is_relative() || !fs::exists(folder / ("lib" + name + ".so")) || !fs::exists(headers / header))
        continue;
      flags.compile = flags.compile + Words{"-I", headers};
      flags.link = flags.link + Words{"-L", folder, "-l" + name};
      recipe.readable.push_back(headers);
      recipe.toolchain += read_file(headers / header);
      break;
    }
  }
}

// Each NAME.py is run, and exports NAME.h and NAME.o into the working folder.
void add_cute(const Solution& solution, const Target& target, Flags& flags, Recipe& recipe) {
  const Python& python = find_python();
  if (python.cute_runtime.empty()) {
    fail(ErrorKind::kUnsupported, "{} has no CuTe DSL: install nvidia-cutlass-dsl", python.executable.string());
  }
  recipe.readable.insert(recipe.readable.end(), python.folders.begin(), python.folders.end());
  recipe.toolchain += read_file(python.cute_runtime.back());
  flags.compile = flags.compile + Words{"-I", "."};
  for (const Source& source : solution.sources) {
    const fs::path path = source.path;
    if (path.extension() != ".py" || path.has_parent_path()) continue;
    recipe.generate.push_back({"env", "CUTE_DSL_ARCH=" + target.arch, python.executable, "-B", "src" / path});
    flags.link.push_back("./" + path.stem().string() + ".o");
  }
  flags.link.push_back(python.cute_runtime.back());
}

Words compile_command(const fs::path& source, const Solution& solution, const Target& target) {
  const fs::path type = source.extension();
  if (type == ".cu" && target.device == Device::kCuda) {
    const std::string architecture = fmt::format("arch=compute_{},code={}", target.arch.substr(3), target.arch);
    return Words{find_nvcc().program, "-ccbin", find_cxx().program, "-std=c++20", "-O3", "-Xcompiler", "-fPIC"} +
           Words{"--expt-relaxed-constexpr", "--resource-usage", "-gencode", architecture} + solution.cuda_cflags;
  }
  if (type != ".cpp" && type != ".cc" && type != ".cxx" && type != ".c") return {};
  // Host code is not timed on a GPU, apart from the gaps between launches; torch's headers are slow to optimise.
  const Words speed = target.device == Device::kCpu ? Words{"-O3", "-march=native", "-fopenmp"} : Words{"-O1"};
  return Words{find_cxx().program, "-std=c++20", "-fPIC", "-fdiagnostics-color=never"} + speed + solution.cflags;
}

}  // namespace

Recipe recipe_for(const Solution& solution, const Target& target) {
  if (solution.binding == Binding::kPython) return python_recipe(solution);
  const bool cuda = target.device == Device::kCuda;
  Recipe recipe;
  recipe.readable = {find_cxx().root};
  recipe.toolchain = find_cxx().version + abi_of(solution, target) + read_file(runtime_dir() / "warpforge.h");
  Flags flags = {{"-I", "src", "-I", runtime_dir()}, {cuda ? "-pthread" : "-fopenmp"}};
  if (solution.uses("cute_dsl")) add_cute(solution, target, flags, recipe);
  add_installed_libraries(solution, flags, recipe);
  if (cuda) add_cuda(solution, flags, recipe);
  if (solution.binding == Binding::kTorch) add_torch(cuda, flags, recipe);
  if (solution.binding == Binding::kTvmFfi) add_tvm_ffi(flags, recipe);
  for (const Source& source : solution.sources) {
    const Words command = compile_command(source.path, solution, target);
    if (command.empty()) continue;
    recipe.objects.push_back(fmt::format("{}.o", recipe.objects.size()));
    recipe.compile.push_back(command + flags.compile + Words{"-c", "src/" + source.path, "-o", recipe.objects.back()});
  }
  // The runner has loaded the driver already, and a host that only compiles has none.
  Words own = solution.ld_flags;
  std::erase_if(own, [](const std::string& flag) { return flag == "-lcuda" || flag == "-lcudart"; });
  recipe.link = Words{find_cxx().program, "-shared", "-s", "-o", kLibraryName} + recipe.objects + own + flags.link;
  return recipe;
}

void write_sources(const Solution& solution, const fs::path& folder) {
  validate(solution);
  for (const Source& source : solution.sources) write_file(folder / source.path, source.content);
}

std::string abi_of(const Solution& solution, const Target& target) {
  const std::string device =
      target.device == Device::kCuda ? target.arch : sha256(cpu_info("flags") + cpu_info("Features"));
  return solution.binding == Binding::kTorch ? device + " " + find_python().abi : device;
}

}  // namespace wd::forge
