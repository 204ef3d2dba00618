// warpdecode's own kernels, with their launch parameters left to the search. docs/kernels.md explains each, and
// `warpdecode tune --from RUN_DIR` takes the winners into a tuning table.
#include "layer.h"

constexpr int ring_launches = kAuto;     // tune: kAuto 2
constexpr int ring_stage = kAuto;        // tune: kAuto 16 24 48 64
constexpr int ring_size = kAuto;         // tune: kAuto 96 128 160
constexpr int ring_group_pairs = kAuto;  // tune: kAuto 8 16
constexpr int ring_up_tiles = kAuto;     // tune: kAuto 1 2
constexpr int ring_up_band = kAuto;      // tune: kAuto 1 2
constexpr int ring_down_tiles = kAuto;   // tune: kAuto 1 2
constexpr int ring_down_band = kAuto;    // tune: kAuto 1 2
constexpr int ring_owned = kAuto;        // tune: kAuto 0 1
constexpr int ring_prefetch = kAuto;     // tune: kAuto 0 32 192

extern "C" void run(const wf_call* call) {
  run_layer(call, {{"ring_launches", ring_launches},
                   {"ring_stage", ring_stage},
                   {"ring_size", ring_size},
                   {"ring_group_pairs", ring_group_pairs},
                   {"ring_up_tiles", ring_up_tiles},
                   {"ring_up_band", ring_up_band},
                   {"ring_down_tiles", ring_down_tiles},
                   {"ring_down_band", ring_down_band},
                   {"ring_owned", ring_owned},
                   {"ring_prefetch", ring_prefetch}});
}
