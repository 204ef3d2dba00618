#include "forge/judge/policy.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "forge/system/text.h"

namespace wd::forge {
namespace {

bool loads_code(std::string_view symbol) {
  constexpr std::array<std::string_view, 10> kPrefixes = {
      "dlopen",      "dlmopen",      "execl",         "execv",           "fexecve",
      "posix_spawn", "cuModuleLoad", "cuLibraryLoad", "cudaLibraryLoad", "cupti"};
  return symbol == "system" || symbol == "popen" ||
         std::ranges::any_of(kPrefixes, [&](std::string_view prefix) { return symbol.starts_with(prefix); });
}

// PyTorch's, cuBLAS's and cuDNN's, by their mangled names.
bool is_library_kernel(const std::string& name) {
  constexpr std::array<std::string_view, 9> kMarks = {"2at6native", "at_cuda_detail", "pytorch_flash",
                                                      "nvjet_",     "_xmma_",         "cublas",
                                                      "cudnn",      "gemv2T_kernel",  "7cutlass7Kernel2"};
  return std::ranges::any_of(kMarks, [&](std::string_view mark) { return contains(name, mark); });
}

}  // namespace

bool declares(const Solution& solution, const std::string& library) {
  return solution.uses(library) || std::ranges::any_of(solution.dependencies, [&](std::string dependency) {
           for (char& c : dependency) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
           return contains(dependency, library);
         });
}

std::string check_imports(const Solution& solution, const std::vector<std::string>& undefined_symbols) {
  for (const std::string& symbol : undefined_symbols) {
    if (loads_code(symbol)) {
      return fmt::format("{} is not allowed: a candidate runs only code that is compiled from its sources.", symbol);
    }
    for (const char* library : {"cublas", "cudnn"}) {
      if (symbol.starts_with(library) && !declares(solution, library)) {
        return fmt::format("{0} belongs to {1}. Write the kernel, or list {1} among the languages.", symbol, library);
      }
    }
  }
  return "";
}

std::string check_kernels(const Solution& solution, const std::vector<std::string>& launched) {
  const bool may_wrap = solution.language() == "pytorch" || solution.uses("cutlass") ||
                        solution.uses("cudnn_frontend") || declares(solution, "cublas") || declares(solution, "cudnn");
  if (may_wrap || launched.empty() || !std::ranges::all_of(launched, is_library_kernel)) return "";
  return fmt::format("The solution is declared as {}, but launched only library kernels. Launch a kernel of your own.",
                     solution.language());
}

}  // namespace wd::forge
