// One projection, as the ring and burst kernels see it.
//
// A strip is up to 32 rows of one expert, and a warpgroup of four warps multiplies it. A band is up to four strips of
// one group, which share their inputs. A stage is a run of a band's units, and a unit is 256 bytes of every row, of
// which each warp of the warpgroup takes a quarter. So the order of a row's sum depends on nothing that is planned.
#pragma once

#include <cstdint>

#include "cuda/experts/smem_layout.h"
#include "ops/moe/views.h"

namespace wd {

constexpr int kRingConsumers = 4;
constexpr int kWarpgroupWarps = 4;
constexpr int kConsumerWarps = kRingConsumers * kWarpgroupWarps;
constexpr int kLonePairs = 8;
constexpr int kBoxBytes = 128;  // of a row, in one tensor copy
constexpr int kRingStepColumns = 32;
constexpr int kGroupClasses = 7;  // groups of up to 1, 2, 4 ... 64 pairs
constexpr int kMostRingGroupPairs = 1 << (kGroupClasses - 1);
constexpr int kFourBitQuarterColumns = 128;

WD_HOST_DEVICE constexpr int unit_bytes(int bits) { return bits == 12 ? 384 : 256; }
WD_HOST_DEVICE constexpr int unit_columns(int bits) { return unit_bytes(bits) * 8 / bits; }

// A larger group takes two warpgroups for each strip. Four-bit codes whose scales are too wide for the widening leave
// registers for only 16.
WD_HOST_DEVICE constexpr int most_warpgroup_pairs(int bits, wd_dtype scale_dtype) {
  return bits == 4 && scale_dtype == WD_DTYPE_DEFAULT ? 16 : kMaxGroupPairs;
}

// What a stage brings for each row besides its weights. The last two come only with a band's last stage. No format has
// both zero points and exceptions.
enum RowField {
  kScalesField,
  kZeroPointsField,
  kExceptionsField = kZeroPointsField,
  kBiasField,
  kGlobalScaleField,
  kRowFields
};
constexpr int kFieldTableBytes = 128;  // where each of a strip's rows has one kind of field

// Byte offsets in a stage, which starts with its strips' weights.
struct StageLayout {
  int field_tables;
  int inputs;
  int metadata;
  int second_field;  // in a row's metadata, which start with its scales and end with its extras
  int metadata_pitch;
  int bytes;
};

// The padding puts neighbouring pairs' inputs in different banks.
WD_HOST_DEVICE constexpr int input_pitch(int bits, int units) { return units * unit_columns(bits) * 2 + 64; }

// One projection. A strip has two halves: gate rows and the same up rows, or else neighbouring rows of one matrix.
struct RingPhase {
  Matrix halves[2];
  bool gated;
  bool has_extras;      // a bias, a global scale or a weight on the input
  bool shares_sectors;  // a stage may end inside what memory reads at once, so L2 should keep that for the next
  bool lone_warps;      // one warp takes a strip that lies whole in a stage, for up to kLonePairs
  int tiles;            // of 16 rows in a strip: 1 or 2
  int strip_rows;       // of each matrix
  int strips;           // of one expert
  int band_strips;      // at most
  int steps;
  int units;
  int scale_bytes;  // 0 for none
  int zero_point_bytes;
  int exception_bytes;                                 // of a row's metadata
  int field_table_bytes;                               // of a strip
  uint8_t most_strips[kGroupClasses];                  // of a stage, by the group's size
  uint8_t stage_units[kRingConsumers][kGroupClasses];  // by the stage's strips and the group's size
  // The vector inside which a tensor of metadata ends, or null. It is not copied whole.
  const uint8_t* part_vectors[2][kRowFields];
  int first_expert_in_part_vector;

  void cut_into_strips(int strip_tiles) {
    tiles = strip_tiles;
    strip_rows = gated ? box_rows() / 2 : box_rows();
    strips = ceil_div(halves[0].rows, strip_rows);
  }

  [[nodiscard]] WD_HOST_DEVICE int box_rows() const { return kTileRows * tiles; }

  [[nodiscard]] WD_HOST_DEVICE StageLayout lay_out(int bits, int band, int width, int pairs, bool last) const {
    // Metadata is copied in aligned vectors, and a stage may start inside a block.
    const int blocks = ((width * unit_columns(bits) - 1) >> halves[0].block_columns_log2) + 2;
    const auto vectors_for = [&](int size) { return size == 0 ? 0 : ((blocks - 1) * size + 31) & ~15; };
    StageLayout layout{};
    layout.field_tables = band * box_rows() * width * unit_bytes(bits);
    layout.inputs = layout.field_tables + band * field_table_bytes;
    layout.metadata = layout.inputs + pairs * input_pitch(bits, width);
    layout.second_field = vectors_for(scale_bytes);
    layout.metadata_pitch = layout.second_field + vectors_for(zero_point_bytes) + exception_bytes;
    if (last && has_extras) layout.metadata_pitch += 32;
    if (layout.metadata_pitch > 32)
      layout.metadata_pitch |= 16;  // an odd number of vectors spreads rows over the banks
    layout.bytes =
        (layout.metadata + band * box_rows() * layout.metadata_pitch + kStageAlignment - 1) & -kStageAlignment;
    return layout;
  }
};

enum RingPhaseIndex { kGateUpPhase, kDownPhase };

// Fills in only what follows from the layer: the matrices, their columns and their metadata.
RingPhase describe_phase(const Experts& experts, RingPhaseIndex index);

// Whether a warp's quarter of a unit lies under one scale, in a format that does not promise it.
bool has_quarter_scales(const Experts& experts);

}  // namespace wd
