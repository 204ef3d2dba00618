#include "cpu/kernels.h"

#include <algorithm>
#include <string_view>

#include "base/error.h"

namespace wd::cpu {

InstructionSet instruction_set(const wd_context& context) {
  const std::string_view tuning = context.tuning == nullptr ? "" : context.tuning;
  if (tuning == "simd=0") return InstructionSet::kPortable;
  if (tuning == "simd=avx2") return std::min(InstructionSet::kAvx2, best_instruction_set());
  require(tuning.empty() || tuning == "simd=1" || tuning == "simd=avx512",
          "context.tuning is '{}'; the CPU back end takes only simd=0, simd=1, simd=avx2 or simd=avx512", tuning);
  return best_instruction_set();
}

Kernels choose_kernels([[maybe_unused]] InstructionSet set, [[maybe_unused]] wd_format format) {
#ifdef __x86_64__
  if (set != InstructionSet::kPortable) {
    return {(set == InstructionSet::kAvx512 ? avx512::multiply_for : avx2::multiply_for)(format),
            avx2::dequantize_row_for(format)};
  }
#endif
  return portable_kernels();
}

}  // namespace wd::cpu
