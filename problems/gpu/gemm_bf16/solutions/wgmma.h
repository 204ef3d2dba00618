// Hopper's warpgroup matrix products, at every width from 8 to 256 columns.
#pragma once

#include <cstdint>

namespace hopper {

// Of each group j of 8 columns, lane 4g + c of warp w holds at [4j + 2h + e] the sum for row 16w + 8h + g and column
// 8j + 2c + e. A narrow product names only the first sums, and the rest take no registers.
using Sums = float[128];

// Names a slab in shared memory: the varying half of its matrix descriptor. It counts in units of 16 bytes, so adding
// 2 moves on by one product.
__device__ inline uint32_t tile_descriptor(uint32_t address) { return 1 << 16 | (address & 0x3ffff) >> 4; }

__device__ inline uint64_t whole_descriptor(uint32_t tile) {
  constexpr uint64_t kSwizzle128 = 1ull << 62, kEightRowStride = 64ull << 32;
  return kSwizzle128 | kEightRowStride | tile;
}

// clang-format off
#define SUMS_8 "%0,%1,%2,%3"
#define SUMS_16 SUMS_8 ",%4,%5,%6,%7"
#define SUMS_24 SUMS_16 ",%8,%9,%10,%11"
#define SUMS_32 SUMS_24 ",%12,%13,%14,%15"
#define SUMS_40 SUMS_32 ",%16,%17,%18,%19"
#define SUMS_48 SUMS_40 ",%20,%21,%22,%23"
#define SUMS_56 SUMS_48 ",%24,%25,%26,%27"
#define SUMS_64 SUMS_56 ",%28,%29,%30,%31"
#define SUMS_72 SUMS_64 ",%32,%33,%34,%35"
#define SUMS_80 SUMS_72 ",%36,%37,%38,%39"
#define SUMS_88 SUMS_80 ",%40,%41,%42,%43"
#define SUMS_96 SUMS_88 ",%44,%45,%46,%47"
#define SUMS_104 SUMS_96 ",%48,%49,%50,%51"
#define SUMS_112 SUMS_104 ",%52,%53,%54,%55"
#define SUMS_120 SUMS_112 ",%56,%57,%58,%59"
#define SUMS_128 SUMS_120 ",%60,%61,%62,%63"
#define SUMS_136 SUMS_128 ",%64,%65,%66,%67"
#define SUMS_144 SUMS_136 ",%68,%69,%70,%71"
#define SUMS_152 SUMS_144 ",%72,%73,%74,%75"
#define SUMS_160 SUMS_152 ",%76,%77,%78,%79"
#define SUMS_168 SUMS_160 ",%80,%81,%82,%83"
#define SUMS_176 SUMS_168 ",%84,%85,%86,%87"
#define SUMS_184 SUMS_176 ",%88,%89,%90,%91"
#define SUMS_192 SUMS_184 ",%92,%93,%94,%95"
#define SUMS_200 SUMS_192 ",%96,%97,%98,%99"
#define SUMS_208 SUMS_200 ",%100,%101,%102,%103"
#define SUMS_216 SUMS_208 ",%104,%105,%106,%107"
#define SUMS_224 SUMS_216 ",%108,%109,%110,%111"
#define SUMS_232 SUMS_224 ",%112,%113,%114,%115"
#define SUMS_240 SUMS_232 ",%116,%117,%118,%119"
#define SUMS_248 SUMS_240 ",%120,%121,%122,%123"
#define SUMS_256 SUMS_248 ",%124,%125,%126,%127"
#define EACH_WIDTH(X) \
  X(8) X(16) X(24) X(32) X(40) X(48) X(56) X(64) X(72) X(80) X(88) X(96) X(104) X(112) X(120) X(128) X(136) X(144) \
  X(152) X(160) X(168) X(176) X(184) X(192) X(200) X(208) X(216) X(224) X(232) X(240) X(248) X(256)
#define BIND_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define BIND_16(i) BIND_4(i), BIND_4(i + 4), BIND_4(i + 8), BIND_4(i + 12)
#define BIND_SUMS BIND_16(0), BIND_16(16), BIND_16(32), BIND_16(48), BIND_16(64), BIND_16(80), BIND_16(96), BIND_16(112)
#define WGMMA(n) "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.bf16.bf16 {" SUMS_##n "}, "

// sums = a[64 x 16] * b[kColumns x 16]^T, plus the old sums if `add`. Both operands are in shared memory.
template <int kColumns>
__device__ inline void wgmma(Sums& sums, uint32_t a, uint32_t b, bool add) {
#define FROM_SHARED(n) \
  if constexpr (kColumns == n) \
    asm volatile("{ .reg .pred add; setp.ne.b32 add, %130, 0;" WGMMA(n) "%128, %129, add, 1, 1, 0, 0; }" \
                 : BIND_SUMS : "l"(whole_descriptor(a)), "l"(whole_descriptor(b)), "r"(int(add)));
  EACH_WIDTH(FROM_SHARED)
}

// The same, with a in registers.
template <int kColumns>
__device__ inline void wgmma(Sums& sums, const uint32_t (&a)[4], uint32_t b, bool add) {
#define FROM_REGISTERS(n) \
  if constexpr (kColumns == n) \
    asm volatile("{ .reg .pred add; setp.ne.b32 add, %133, 0;" WGMMA(n) "{%128,%129,%130,%131}, %132, add, 1, 1, 0; }" \
                 : BIND_SUMS : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(whole_descriptor(b)), "r"(int(add)));
  EACH_WIDTH(FROM_REGISTERS)
}
// clang-format on

__device__ inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
__device__ inline void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Also keeps the compiler from reading the sums any earlier.
__device__ inline void wgmma_finish(Sums& sums) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" : BIND_SUMS::"memory");
}

}  // namespace hopper
