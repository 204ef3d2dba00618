#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

namespace wd {

enum class Design : uint8_t { kScalar, kTile, kRing, kGrouped };
constexpr std::array kDesignNames{"scalar", "tile", "ring", "grouped"};
constexpr const char* design_name(Design design) { return kDesignNames.at(static_cast<size_t>(design)); }

// Overrides of the launch parameters; docs/kernels.md explains each.
struct Tuning {
  std::optional<Design> design;  // only a tuning table sets this

  std::optional<int> warps;
  std::optional<int> group_pairs;
  std::optional<int> up_spread;
  std::optional<int> down_rows;
  std::optional<int> down_segments;
  std::optional<int> down_slots;
  std::optional<int> prefetch;
  std::optional<int> head;
  std::optional<int> bundle_log2;
  std::optional<int> direct_up;
  std::optional<int> direct_down;

  std::optional<int> ring;
  std::optional<int> ring_from;
  std::optional<int> ring_launches;
  std::optional<int> ring_rounds;
  std::optional<int> ring_stage;
  std::optional<int> ring_size;
  std::optional<int> ring_window;
  std::optional<int> ring_group_pairs;
  std::optional<int> ring_up_tiles;
  std::optional<int> ring_inputs;
  std::optional<int> ring_down_tiles;
  std::optional<int> ring_strip_cost;
  std::optional<int> ring_claim;
  std::optional<int> ring_lone_warps;
  std::optional<int> ring_late_pairs;
  std::optional<int> burst;

  std::optional<int> stripe;
};

struct Knob {
  std::string_view name;
  std::optional<int> Tuning::* field;
  int lowest;
  int highest;
  bool changes_bits = false;  // of the output, which keeps it out of the tuning table
};

std::span<const Knob> tuning_knobs();

// Reads "name=value,...", which may be null. Throws on an unknown name or a value out of range.
Tuning parse_tuning(const char* text);

}  // namespace wd
