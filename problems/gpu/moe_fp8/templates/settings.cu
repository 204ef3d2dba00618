// warpdecode's own kernels, with their launch parameters left to the search. docs/kernels.md explains each, and
// `warpdecode tune --from RUN_DIR` takes the winners into a tuning table.
#include "layer.h"

constexpr int ring_stage = kAuto;        // tune: kAuto 16 24 48 64
constexpr int ring_size = kAuto;         // tune: kAuto 96 128 160
constexpr int ring_group_pairs = kAuto;  // tune: kAuto 8 16
constexpr int ring_owned = kAuto;        // tune: kAuto 0 1
constexpr int ring_up_tiles = kAuto;     // tune: kAuto 1 2
constexpr int ring_down_tiles = kAuto;   // tune: kAuto 1 2
constexpr int ring_head = kAuto;         // tune: kAuto 0 32 128
constexpr int ring_inputs = kAuto;       // tune: kAuto 16 48 96

extern "C" void run(const wf_call* call) {
  run_layer(call, {{"ring_stage", ring_stage},
                   {"ring_size", ring_size},
                   {"ring_group_pairs", ring_group_pairs},
                   {"ring_owned", ring_owned},
                   {"ring_up_tiles", ring_up_tiles},
                   {"ring_down_tiles", ring_down_tiles},
                   {"ring_head", ring_head},
                   {"ring_inputs", ring_inputs}});
}
