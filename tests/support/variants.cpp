#include "support/variants.h"

#include <cstdlib>
#include <string_view>

namespace wd::test {
namespace {

// Every test runs on every line of this table.
constexpr Variant kVariants[] = {
    {.name = "cpu_simd", .device = WD_DEVICE_CPU, .plans = "cpu/*"},
    {.name = "cpu_avx2", .device = WD_DEVICE_CPU, .plans = "cpu/simd", .tuning = "simd=avx2"},
    {.name = "cpu_plain", .device = WD_DEVICE_CPU, .plans = "cpu/plain", .tuning = "simd=0"},
    {.name = "gpu_scalar", .device = WD_DEVICE_CUDA, .plans = "scalar", .kernel = WD_KERNEL_SCALAR},
    {.name = "gpu_tile", .device = WD_DEVICE_CUDA, .plans = "@(tile|ring)/*", .kernel = WD_KERNEL_TILE},
    {.name = "gpu_overlap",
     .device = WD_DEVICE_CUDA,
     .plans = "@(tile|ring)/*",
     .kernel = WD_KERNEL_TILE,
     .overlap_launch = true},
    {.name = "gpu_odd",
     .device = WD_DEVICE_CUDA,
     .plans = "tile/stream",
     .kernel = WD_KERNEL_TILE,
     .overlap_launch = true,
     .tuning =
         "ring=0,warps=3,group_pairs=32,up_spread=0,down_rows=16,down_slots=0,prefetch=1,bundle_log2=3,direct_up=0,"
         "direct_down=0"},
    {.name = "gpu_direct",
     .device = WD_DEVICE_CUDA,
     .plans = "tile/direct",
     .kernel = WD_KERNEL_TILE,
     .tuning = "ring=0,direct_up=1,direct_down=1"},
    {.name = "gpu_warps",
     .device = WD_DEVICE_CUDA,
     .plans = "tile/*",
     .kernel = WD_KERNEL_TILE,
     .overlap_launch = true,
     .tuning = "ring=0"},
    {.name = "gpu_ring", .device = WD_DEVICE_CUDA, .plans = "ring/*", .kernel = WD_KERNEL_TILE, .tuning = "ring=1"},
    {.name = "gpu_split",
     .device = WD_DEVICE_CUDA,
     .plans = "ring/split",
     .kernel = WD_KERNEL_TILE,
     .overlap_launch = true,
     .tuning = "ring=1,ring_launches=2,burst=0"},
    {.name = "gpu_cramped",
     .device = WD_DEVICE_CUDA,
     .plans = "ring/@(whole|split)",
     .kernel = WD_KERNEL_TILE,
     .tuning =
         "ring=1,ring_stage=1,ring_size=1,ring_inputs=200,ring_up_tiles=2,ring_down_tiles=2,ring_claim=3,burst=0"},
    {.name = "gpu_grouped",
     .device = WD_DEVICE_CUDA,
     .plans = "grouped",
     .kernel = WD_KERNEL_GROUPED,
     .overlap_launch = true},
    {.name = "gpu_striped",
     .device = WD_DEVICE_CUDA,
     .plans = "grouped",
     .kernel = WD_KERNEL_GROUPED,
     .tuning = "stripe=1"},
    {.name = "gpu_auto", .device = WD_DEVICE_CUDA, .plans = "@(scalar|tile/*|ring/*|grouped)"},
};

bool has_avx512() {
#ifdef __x86_64__
  __builtin_cpu_init();
  return __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vbmi");
#else
  return false;
#endif
}

}  // namespace

std::vector<Variant> variants() {
  std::vector<Variant> all(std::begin(kVariants), std::end(kVariants));
  if (const char* tuning = std::getenv("WD_TEST_TUNING")) {
    all.push_back({.name = "gpu_tuned", .device = WD_DEVICE_CUDA, .kernel = WD_KERNEL_TILE, .tuning = tuning});
  }
  if (!has_avx512()) {  // then cpu_simd is that already
    std::erase_if(all, [](const Variant& variant) { return variant.name == std::string_view("cpu_avx2"); });
  }
  if (wd_cuda_device_count() == 0) {
    std::erase_if(all, [](const Variant& variant) { return variant.device == WD_DEVICE_CUDA; });
  }
  return all;
}

std::vector<Variant> variants_on(wd_device device) {
  std::vector<Variant> all = variants();
  std::erase_if(all, [&](const Variant& variant) { return variant.device != device; });
  return all;
}

}  // namespace wd::test
