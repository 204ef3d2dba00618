// Plain loops, compiled once for each instruction set. Nothing in them is reordered or fused, so all give the same
// bits.
#pragma once

#include "cpu/kernels.h"

namespace wd::cpu {

#ifdef __x86_64__
template <class Loops>
[[gnu::target("avx2,fma"), gnu::flatten]] void with_avx2(Loops loops) {
  loops();
}

template <class Loops>
[[gnu::target("fma,avx512f,avx512bw,avx512dq,avx512vl"), gnu::flatten]] void with_avx512(Loops loops) {
  loops();
}
#endif

template <class Loops>
void with_widest_vectors(Loops loops) {
#ifdef __x86_64__
  if (best_instruction_set() == InstructionSet::kAvx512) return with_avx512(loops);
  if (best_instruction_set() == InstructionSet::kAvx2) return with_avx2(loops);
#endif
  loops();
}

}  // namespace wd::cpu
