#include "cpu/kernels.h"

#include <string_view>

#include "base/error.h"

namespace wd::cpu {

bool uses_simd(const wd_context& context) {
  const std::string_view tuning = context.tuning == nullptr ? "" : context.tuning;
  require(tuning.empty() || tuning == "simd=0" || tuning == "simd=1",
          "context.tuning is '{}'; the CPU back end takes only simd=0 or simd=1", tuning);
#ifdef __x86_64__
  return tuning != "simd=0" && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");  // these imply F16C
#else
  return false;
#endif
}

Kernels choose_kernels([[maybe_unused]] bool simd, [[maybe_unused]] wd_format format) {
#ifdef __x86_64__
  if (simd) return {avx2::multiply_for(format), avx2::dequantize_row_for(format)};
#endif
  return portable_kernels();
}

}  // namespace wd::cpu
