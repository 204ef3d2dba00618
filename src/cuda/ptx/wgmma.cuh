// Hopper's warpgroup multiplication, with A in registers and B in shared memory. Only sm_90a code has it.
#pragma once

#include <cstdint>

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

namespace wd::cuda {

// Rows of 128 bytes, whose vector v lies at place v ^ row % 8. Adding n / 16 moves it on by n bytes.
__device__ __forceinline__ uint64_t swizzled_descriptor(uint32_t address) {
  return (address >> 4 & 0x3fffU) | uint64_t{1} << 16 | uint64_t{1024 >> 4} << 32 | uint64_t{1} << 62;
}

// Between other instructions' use of a register and wgmma's.
__device__ __forceinline__ void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

// Waits for all that the warpgroup has started.
__device__ __forceinline__ void wgmma_finish() {
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
}

// The instruction names each of its N / 2 sums.
// clang-format off
#define WD_8(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
                "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define WD_SUMS_16 WD_8(0)
#define WD_SUMS_32 WD_SUMS_16, WD_8(8)
#define WD_SUMS_48 WD_SUMS_32, WD_8(16)
#define WD_SUMS_64 WD_SUMS_48, WD_8(24)
#define WD_SUMS_80 WD_SUMS_64, WD_8(32)
#define WD_SUMS_96 WD_SUMS_80, WD_8(40)
#define WD_SUMS_112 WD_SUMS_96, WD_8(48)
#define WD_SUMS_128 WD_SUMS_112, WD_8(56)
#define WD_SUMS_144 WD_SUMS_128, WD_8(64)
#define WD_SUMS_160 WD_SUMS_144, WD_8(72)
#define WD_SUMS_176 WD_SUMS_160, WD_8(80)
#define WD_SUMS_192 WD_SUMS_176, WD_8(88)
#define WD_NAMES_16 "%0,%1,%2,%3,%4,%5,%6,%7"
#define WD_NAMES_32 WD_NAMES_16 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define WD_NAMES_48 WD_NAMES_32 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define WD_NAMES_64 WD_NAMES_48 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define WD_NAMES_80 WD_NAMES_64 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define WD_NAMES_96 WD_NAMES_80 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define WD_NAMES_112 WD_NAMES_96 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define WD_NAMES_128 WD_NAMES_112 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define WD_NAMES_144 WD_NAMES_128 ",%64,%65,%66,%67,%68,%69,%70,%71"
#define WD_NAMES_160 WD_NAMES_144 ",%72,%73,%74,%75,%76,%77,%78,%79"
#define WD_NAMES_176 WD_NAMES_160 ",%80,%81,%82,%83,%84,%85,%86,%87"
#define WD_NAMES_192 WD_NAMES_176 ",%88,%89,%90,%91,%92,%93,%94,%95"
#define WD_WGMMA(n, a_and_b, add)                                                                       \
  if constexpr (N == n)                                                                                 \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.bf16.bf16 {" WD_NAMES_##n "}, "        \
                 a_and_b ", " add ", 1, 1, 0;"                                                          \
                 : WD_SUMS_##n : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "l"(b), "n"(int{Add}))

// d[64xN] = a[64x16] * b[16xN], plus d if Add. A warp's 16 rows of a and d lie in its registers as for mma().
template <int N, bool Add>
__device__ __forceinline__ void wgmma(float (&d)[N / 2], uint32_t a0, uint32_t a1, uint32_t a2, uint32_t a3,
                                      uint64_t b) {
  WD_WGMMA(16, "{%8,%9,%10,%11}, %12", "%13");
  WD_WGMMA(32, "{%16,%17,%18,%19}, %20", "%21");
  WD_WGMMA(48, "{%24,%25,%26,%27}, %28", "%29");
  WD_WGMMA(64, "{%32,%33,%34,%35}, %36", "%37");
  WD_WGMMA(80, "{%40,%41,%42,%43}, %44", "%45");
  WD_WGMMA(96, "{%48,%49,%50,%51}, %52", "%53");
  WD_WGMMA(112, "{%56,%57,%58,%59}, %60", "%61");
  WD_WGMMA(128, "{%64,%65,%66,%67}, %68", "%69");
  WD_WGMMA(144, "{%72,%73,%74,%75}, %76", "%77");
  WD_WGMMA(160, "{%80,%81,%82,%83}, %84", "%85");
  WD_WGMMA(176, "{%88,%89,%90,%91}, %92", "%93");
  WD_WGMMA(192, "{%96,%97,%98,%99}, %100", "%101");
}
// clang-format on

}  // namespace wd::cuda

#endif
