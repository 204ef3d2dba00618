// warpdecode's own kernels, with their launch parameters left to the search. docs/kernels.md explains each, and
// `warpdecode tune --from RUN_DIR` takes the winners into a tuning table.
#include "layer.h"

constexpr int prefetch = kAuto;     // tune: kAuto 0 4 8 16
constexpr int head = kAuto;         // tune: kAuto 0 8 40
constexpr int direct_up = kAuto;    // tune: kAuto 0 1
constexpr int direct_down = kAuto;  // tune: kAuto 0 1
constexpr int bundle_log2 = kAuto;  // tune: kAuto 0 1 2
constexpr int up_spread = kAuto;    // tune: kAuto 384 1536
constexpr int down_slots = kAuto;   // tune: kAuto 384 1536
constexpr int ring_window = kAuto;  // tune: kAuto 48 96
constexpr int ring_stage = kAuto;   // tune: kAuto 24 48

extern "C" void run(const wf_call* call) {
  run_layer(call, {{"prefetch", prefetch},
                   {"head", head},
                   {"direct_up", direct_up},
                   {"direct_down", direct_down},
                   {"bundle_log2", bundle_log2},
                   {"up_spread", up_spread},
                   {"down_slots", down_slots},
                   {"ring_window", ring_window},
                   {"ring_stage", ring_stage}});
}
