// Shapes with enough work that the tile kernels share it out in several ways within one launch.
#include "support/fixture.h"

namespace wd::test {
namespace {

WD_SUITE(Schedules, each_variant(variants_on(WD_DEVICE_CUDA)));

// A full batch gives each block more gate/up items than it has warps; one token gives it a few.
TEST_P(Schedules, ManyItemsABlockGiveTheSameBitsAsFew) {
  for (const wd_format format : {WD_FORMAT_BF16, WD_FORMAT_NVFP4}) {
    check_invariance(Layer(ExpertsSpec{.format = format, .hidden = 776, .intermediate = 640}),
                     {.count = 64, .top_k = 16, .y_dtype = WD_F32}, {1, 9, 2});
  }
}

// On an H100 a block owns three tiles of y, and the batch decides how many of them it sums at once.
TEST_P(Schedules, SeveralTilesABlockGiveTheSameBitsInAnyBatch) {
  for (const wd_format format : {WD_FORMAT_BF16, WD_FORMAT_INT4_ZP}) {
    check_invariance(Layer(ExpertsSpec{.format = format, .hidden = 4232, .intermediate = 32, .bias_dtype = WD_BF16}),
                     {.count = 64, .top_k = 8, .y_dtype = WD_F32}, {1, 40, 5});
  }
}

// The ring kernel can read this layer, and the default takes it only for the larger batch.
TEST_P(Schedules, InvarianceHoldsWhereTheFastestDesignChanges) {
  const Layer layer(ExpertsSpec{.format = WD_FORMAT_FP8_BLOCK, .experts = 9, .hidden = 768, .intermediate = 512});
  check_invariance(layer, {.count = 70, .top_k = 4, .y_dtype = WD_F32}, {1, 7, 8, 64});
}

}  // namespace
}  // namespace wd::test
