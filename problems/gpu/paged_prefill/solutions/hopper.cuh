// Hopper's barriers, copies and warp-group products, as thin wrappers. Shared memory is named by 32-bit addresses.
#pragma once

#include <cstdint>

namespace hopper {

__device__ inline uint32_t address(const void* in_shared) { return __cvta_generic_to_shared(in_shared); }

__device__ inline void init_barrier(uint32_t barrier, int count) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(count));
}

__device__ inline void arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

__device__ inline void arrive_when_copied(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

__device__ inline void wait(uint32_t barrier, uint32_t parity) {
  asm volatile(
      "{ .reg .pred done;\n"
      "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra again; }" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

// Copies 16 bytes, or writes zeros and reads nothing.
__device__ inline void copy_or_zero(uint32_t to, const void* from, bool zero) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p; }" ::"r"(to),
               "l"(from), "r"(uint32_t{zero})
               : "memory");
}

__device__ inline void load_matrices(uint32_t (&r)[4], uint32_t from) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(from)
               : "memory");
}

__device__ inline void store_matrices(uint32_t to, const uint32_t (&r)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(r[0]), "r"(r[1]),
               "r"(r[2]), "r"(r[3])
               : "memory");
}

__device__ inline uint4 load_shared(uint32_t from) {
  uint4 r;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(r.x), "=r"(r.y), "=r"(r.z), "=r"(r.w)
               : "r"(from)
               : "memory");
  return r;
}

__device__ inline uint32_t pack_bf16(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

__device__ inline float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// cp.async writes through the generic proxy and wgmma reads through the async one. A barrier alone does not order them.
__device__ inline void fence_proxies() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

__device__ inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Keeps the compiler from moving work on these registers across this point.
template <int kCount = 64>
__device__ inline void pin(float (&values)[64]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(values[i])::"memory");
}

// Waits until at most kPending groups are in flight, and keeps the compiler from reading `sums` any earlier.
template <int kPending, int kCount = 64>
__device__ inline void await_products(float (&sums)[64]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  pin<kCount>(sums);
}

// A matrix in shared memory is rows of 128 bytes under the 128-byte swizzle, in groups of eight that are 1,024 bytes
// apart. This is the varying half of its descriptor; `panel` is the distance to the next 64 columns.
__device__ inline uint32_t describe(uint32_t address, uint32_t panel) { return address >> 4 | panel >> 4 << 16; }
constexpr uint32_t kSwizzledRows = 1U << 30 | 1024 >> 4;

#define HOPPER_8(d, i)                                                                                        \
  "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), \
      "+f"(d[i + 7])
#define HOPPER_64(d)                                                                                                   \
  HOPPER_8(d, 0), HOPPER_8(d, 8), HOPPER_8(d, 16), HOPPER_8(d, 24), HOPPER_8(d, 32), HOPPER_8(d, 40), HOPPER_8(d, 48), \
      HOPPER_8(d, 56)
#define HOPPER_PRODUCT                                                                                    \
  "wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 "                                                \
  "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, " \
  "%22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, "  \
  "%42, %43, %44, %45, %46, %47, %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63}, "

// d[64 x 128] = a[64 x 16] b + (add ? d : 0), with `a` in registers. The rows of b are its n, or its k if kRowsAreK.
template <bool kRowsAreK>
__device__ inline void multiply(float (&d)[64], const uint32_t (&a)[4], uint32_t b, bool add) {
  asm volatile("{ .reg .pred p; .reg .b64 b; setp.ne.u32 p, %69, 0; mov.b64 b, {%68, %70};\n" HOPPER_PRODUCT
               "{%64, %65, %66, %67}, b, p, 1, 1, %71; }"
               : HOPPER_64(d)
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b), "r"(uint32_t{add}), "n"(kSwizzledRows),
                 "n"(int{kRowsAreK}));
}

// The first 64 columns only, with the rows of b as its n.
__device__ inline void multiply_half(float (&d)[64], const uint32_t (&a)[4], uint32_t b, bool add) {
  asm volatile(
      "{ .reg .pred p; .reg .b64 b; setp.ne.u32 p, %37, 0; mov.b64 b, {%36, %38};\n"
      "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, "
      "%13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, "
      "{%32, %33, %34, %35}, b, p, 1, 1, 0; }"
      : HOPPER_8(d, 0), HOPPER_8(d, 8), HOPPER_8(d, 16), HOPPER_8(d, 24)
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b), "r"(uint32_t{add}), "n"(kSwizzledRows));
}

}  // namespace hopper
