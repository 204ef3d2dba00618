// warpdecode's own kernels, with their launch parameters left to the search. docs/kernels.md explains each, and
// `warpdecode tune --from RUN_DIR` takes the winners into a tuning table.
#include "layer.h"

constexpr int ring_window = kAuto;      // tune: kAuto 32 48 96
constexpr int ring_stage = kAuto;       // tune: kAuto 16 24 48
constexpr int ring_inputs = kAuto;      // tune: kAuto 12 50
constexpr int head = kAuto;             // tune: kAuto 0 8 32
constexpr int ring_up_tiles = kAuto;    // tune: kAuto 1 2
constexpr int ring_down_tiles = kAuto;  // tune: kAuto 1 2
constexpr int ring_strip_cost = kAuto;  // tune: kAuto 0 4 8
constexpr int burst = kAuto;            // tune: kAuto 0 1

extern "C" void run(const wf_call* call) {
  run_layer(call, {{"ring_window", ring_window},
                   {"ring_stage", ring_stage},
                   {"ring_inputs", ring_inputs},
                   {"head", head},
                   {"ring_up_tiles", ring_up_tiles},
                   {"ring_down_tiles", ring_down_tiles},
                   {"ring_strip_cost", ring_strip_cost},
                   {"burst", burst}});
}
