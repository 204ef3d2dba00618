#include "cuda/experts/tuning.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <string_view>

#include "base/error.h"
#include "cuda/experts/ring/plan.h"
#include "cuda/experts/tile/plan.h"
#include "ops/moe/block.h"

namespace wd {
namespace {

constexpr std::array kKnobs{
    Knob{"warps", &Tuning::warps, 1, kMaxTileWarps},
    Knob{"group_pairs", &Tuning::group_pairs, 1, kMaxGroupPairs},
    Knob{"up_spread", &Tuning::up_spread, 0, 2048},
    Knob{"down_rows", &Tuning::down_rows, 1, kTileRows},
    Knob{"down_segments", &Tuning::down_segments, 1, 16, true},
    Knob{"down_slots", &Tuning::down_slots, 0, 2048},
    Knob{"bundle_log2", &Tuning::bundle_log2, 0, 4},
    Knob{"direct_up", &Tuning::direct_up, 0, 1},
    Knob{"direct_down", &Tuning::direct_down, 0, 1},
    Knob{"prefetch", &Tuning::prefetch, 0, 64},
    Knob{"head", &Tuning::head, 0, 64},
    Knob{"ring", &Tuning::ring, 0, 1, true},
    Knob{"ring_from", &Tuning::ring_from, 1, kMaxChunkTokens, true},
    Knob{"ring_launches", &Tuning::ring_launches, 1, 2},
    Knob{"ring_rounds", &Tuning::ring_rounds, 1, 2},
    Knob{"ring_stage", &Tuning::ring_stage, 1, 64},
    Knob{"ring_window", &Tuning::ring_window, 1, 256},
    Knob{"ring_size", &Tuning::ring_size, 1, 256},
    Knob{"ring_group_pairs", &Tuning::ring_group_pairs, 1, kMostRingGroupPairs},
    Knob{"ring_up_tiles", &Tuning::ring_up_tiles, 1, 2},
    Knob{"ring_inputs", &Tuning::ring_inputs, 1, 200},
    Knob{"ring_down_tiles", &Tuning::ring_down_tiles, 1, 2},
    Knob{"ring_strip_cost", &Tuning::ring_strip_cost, 0, 16},
    Knob{"ring_claim", &Tuning::ring_claim, 0, 16},
    Knob{"ring_lone_warps", &Tuning::ring_lone_warps, 0, 1},
    Knob{"ring_late_pairs", &Tuning::ring_late_pairs, 1, kMostRingGroupPairs},
    Knob{"burst", &Tuning::burst, 0, 1},
    Knob{"stripe", &Tuning::stripe, 0, 1 << 16},
};

void apply(Tuning& tuning, std::string_view setting) {
  const size_t equals = setting.find('=');
  const std::string_view name = setting.substr(0, equals);
  const auto* knob = std::ranges::find(kKnobs, name, &Knob::name);
  require(knob != kKnobs.end(), "context.tuning: '{}' is not a launch parameter of the CUDA back end", name);
  const std::string_view text = equals == std::string_view::npos ? "" : setting.substr(equals + 1);
  int value = -1;
  const char* end = std::from_chars(text.begin(), text.end(), value).ptr;
  require(end == text.end() && value >= knob->lowest && value <= knob->highest,
          "context.tuning: {} is '{}'; it must be from {} to {}", name, text, knob->lowest, knob->highest);
  tuning.*knob->field = value;
}

}  // namespace

std::span<const Knob> tuning_knobs() { return kKnobs; }

Tuning parse_tuning(const char* text) {
  Tuning tuning;
  for (std::string_view rest = text == nullptr ? "" : text; !rest.empty();) {
    const size_t length = std::min(rest.find(','), rest.size());
    apply(tuning, rest.substr(0, length));
    rest.remove_prefix(std::min(length + 1, rest.size()));
  }
  return tuning;
}

}  // namespace wd
