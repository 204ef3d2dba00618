// A consumer warp's 16 rows of a tile, from their codes in the ring of boxes to BF16 in its registers. It has two
// octets of rows: one of each half where those are gate and up. Quad q holds a row of both, and in a step of 32 columns
// each of its lanes widens eight columns of them.
#pragma once

#include "cuda/experts/grouped/exceptions.cuh"
#include "cuda/experts/grouped/units.cuh"

namespace wd::cuda {

// A consumer thread's rows.
template <int Bits>
struct ThreadRows {
  const GroupedPhase& phase;
  uint32_t thread = fresh_thread_index() - kProducerThreads;

  __device__ uint32_t lane() const { return thread % kWarpSize; }
  __device__ uint32_t octet_in_box(int which) const {
    return phase.gated() ? thread / kWarpSize + which * phase.half_rows / 8 : thread / kWarpSize * 2 + which;
  }
  // Two neighbouring quads have neurons that down wants side by side.
  __device__ uint32_t row_in_octet(uint32_t quad) const {
    return Bits == 4 && phase.rows != TileRows::kDown ? quad / 2 + quad % 2 * 4 : quad;
  }
  __device__ uint32_t row_in_box(int which) const { return 8 * octet_in_box(which) + row_in_octet(lane() / 4); }
  __device__ int octet_start(int tile, int which) const {
    return phase.first_row(tile, 0) + 8 * int(octet_in_box(phase.gated() ? 0 : which));
  }
};

// Where a lane finds its rows in a box and its metadata. That is the same for all tiles of a projection.
struct RowPlaces {
  uint32_t codes;      // in the first box
  uint32_t scales[2];  // the low two bits say where in its word a row's first scale lies
  uint32_t zero_points[2];
  uint32_t nibble;  // the row's place in its octet

  template <int Bits>
  static __device__ __forceinline__ RowPlaces of(const GroupedPhase& phase) {
    const ThreadRows<Bits> rows{phase};
    const uint32_t loaded = rows.row_in_octet(rows.lane() % 8);
    const uint32_t nibble = rows.row_in_octet(rows.lane() / 4);
    RowPlaces places;
    places.codes = smem_address((8 * rows.octet_in_box(rows.lane() / 8 % 2) + loaded) * kSwizzleBytes +
                                (rows.lane() / 16 ^ loaded) * 16);
    for (int which = 0; which < 2; ++which) {
      places.scales[which] = rows.row_in_box(which) * phase.metadata.pitch;
      places.zero_points[which] =
          phase.metadata.zero_points + rows.octet_in_box(which) * phase.metadata.zero_point_pitch + nibble / 2;
    }
    places.nibble = nibble;
    return places;
  }
};

// What turns a row's sum into its result.
struct RowExtras {
  float factor;
  float bias;

  __device__ float finish(float sum) const { return fmaf(sum, factor, bias); }
  __device__ float finish(float sum, float input_weight) const { return fmaf(sum * factor, input_weight, bias); }
};

template <class Codec>
class WarpWeights {
  using Element = typename Codec::Element;
  using Widener = Widen<Element>;
  static constexpr int kBits = Element::kBits;
  static constexpr int kWords = Widener::kWords;

 public:
  // The codes of some steps, with what widens them, and the scales that their sums then need.
  template <int Steps>
  struct Codes {
    uint32_t words[Steps][2][kWords];
    uint32_t operands[Steps];  // for both rows
    float scales[Steps][2];
    bool has_large_powers;  // in any lane
  };

  __device__ WarpWeights(const GroupedLayout& layout, const GroupedPhase& phase, BufferRing& boxes, RowPlaces& places)
      : layout_(layout), phase_(phase), boxes_(boxes), places_(places), packed_(phase) {}

  __device__ __forceinline__ void start(int expert, int tile) {
    if (Codec::kScaled && phase_.skewed) {
#pragma unroll
      for (int which = 0; which < 2; ++which) {
        const uint8_t* first = phase_.halves[which].scale_row(expert, row(tile, which));
        places_.scales[which] = kept(select_bits(3, reinterpret_cast<uintptr_t>(first), places_.scales[which]));
      }
    }
    if constexpr (Codec::kExceptions) {
      boxes_.wait_until_full();
#pragma unroll
      for (int which = 0; which < 2; ++which) {
        const bool exists = uint32_t(row(tile, which)) < uint32_t(phase_.halves[which].rows);
        const uint32_t record = row_metadata(which) + phase_.metadata.exceptions;
        packed_.start(which, exists ? smem<uint8_t>(metadata() + places_.scales[which]) : 127,
                      exists ? ExceptionRecord{smem<uint32_t>(record), smem<uint32_t>(record + 4)} : ExceptionRecord{});
      }
    }
  }

  // Frees the tile's last box. It brings the biases and global scales, so that no register holds them through the loop.
  __device__ __forceinline__ void finish(int expert, RowExtras (&extras)[2]) {
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const Matrix& matrix = phase_.halves[which];
      extras[which] = {kShrink, 0};
      if (phase_.has_extras) {
        const uint32_t place = row_metadata(which) + phase_.metadata.extras;
        const float global_scale = smem<float>(place);
        extras[which].factor *= matrix.global_scales.data != nullptr ? global_scale : 1.0F;
        extras[which].bias = bias_in(smem<uint32_t>(place + 4), matrix, expert);
      }
      if constexpr (Codec::kExceptions) extras[which].factor *= packed_.factor(which);
      if constexpr (loop_of<Codec>().changes_unit()) extras[which].factor *= units_.unit(which);
    }
    boxes_.pass_as_free();
  }

  // Reads the next steps, which start at `column`. Only packed ones run on from one box into the next.
  template <int Steps>
  __device__ __forceinline__ Codes<Steps> fetch(uint32_t column) {
    constexpr int kBytes = 16 * Steps * kWords;
    Codes<Steps> codes{};
    const uint32_t first = column / (Steps * kGroupedStepColumns) * kBytes % kSwizzleBytes;
    const bool runs_on = Codec::kExceptions && first + kBytes > kSwizzleBytes;
    BufferRing last_box = boxes_;
    if (runs_on) last_box.pass();
    if (first == 0 || runs_on) last_box.wait_until_full();
    if (!loop_of<Codec>().changes_unit() || first == 0) read_metadata(codes, column);
#pragma unroll
    for (int vector = 0; vector < Steps * kWords; vector += 2) {
      const uint32_t byte = first + 16 * vector;
      const int buffer = byte < kSwizzleBytes ? boxes_.buffer() : last_box.buffer();
      uint32_t loaded[4];
      load_matrices(loaded, (places_.codes ^ byte % kSwizzleBytes) + buffer * loop_of<Codec>().box_bytes());
      for (int i = 0; i < 4; ++i) codes.words[(vector + i / 2) / kWords][i % 2][(vector + i / 2) % kWords] = loaded[i];
    }
    if constexpr (kScalesArePowers) {
      uint32_t all = 0;
      for (const uint32_t operands : codes.operands) all |= operands;
      codes.has_large_powers = !__all_sync(kAllLanes, Widener::are_small_powers(all));
    }
    return codes;
  }

  // Frees the box that those steps were the last to read, unless it is the tile's last. Their codes must have been
  // multiplied by now, so that TMA cannot overwrite one that is still being read.
  template <int Steps>
  __device__ __forceinline__ void release(uint32_t column) {
    constexpr int kBytes = 16 * Steps * kWords;
    const uint32_t end = column / (Steps * kGroupedStepColumns) * kBytes % kSwizzleBytes + kBytes;
    const bool last = column + Steps * kGroupedStepColumns >= uint32_t(phase_.columns);
    if (end < kSwizzleBytes + last) return;
    boxes_.pass_as_free();
  }

  // Widens Count of those steps, from step First on.
  template <int First, int Count, int Steps>
  __device__ __forceinline__ void widen(Bf16Pairs (&weights)[Count][2], const Codes<Steps>& codes, int column) {
    if constexpr (kScalesArePowers) {
      if (__builtin_expect(codes.has_large_powers, 0)) return widen_with_large_powers<First>(weights, codes, column);
    }
#pragma unroll
    for (int step = 0; step < Count; ++step) {
      uint32_t operands = kBits == 8 ? Widener::kOperand : codes.operands[First + step];
      if constexpr (kScalesArePowers) operands = Widener::operands_with_small_powers(operands);
#pragma unroll
      for (int which = 0; which < 2; ++which) {
        const auto& words = codes.words[First + step][which];
        weights[step][which] =
            Widener::octet(words, Codec::kExceptions ? packed_.operand(which) : doubled_half(operands, which));
        NanWatch<Element> watch;
        watch.look_at(words);
        watch.spoil(weights[step][which]);
      }
    }
    if constexpr (Codec::kExceptions) packed_.patch(weights, column + First * kGroupedStepColumns);
    if constexpr (loop_of<Codec>().changes_unit()) units_.apply_rest(weights);
  }

  __device__ __forceinline__ void change_units(const float (&scales)[2], float (&ratios)[2]) {
    units_.change(scales, ratios);
  }

 private:
  static constexpr int kBoxColumns = loop_of<Codec>().box_columns();

  // An E2M1 code times its scale is exact in BF16, so those scales ride in the widening.
  static constexpr bool kScalesOperand = std::is_same_v<Element, E2m1Element>;
  static constexpr bool kScalesArePowers = kScalesOperand && Codec::kScaleDtype == WD_E8M0;
  static constexpr float kShrink =
      kScalesArePowers ? Widen<E2m1Element>::kPowerShrink : (kScalesOperand ? Widen<E2m1Element>::kShrink : 1);

  __device__ uint32_t metadata() const { return layout_.metadata_offset + boxes_.buffer() * layout_.metadata_bytes; }

  __device__ uint32_t row_metadata(int which) const { return metadata() + (places_.scales[which] & ~3U); }
  __device__ int row(int tile, int which) const {
    const ThreadRows<kBits> rows{phase_};
    return rows.octet_start(tile, which) + rows.row_in_octet(rows.lane() / 4);
  }

  // Without a branch, since a short tile has no time for one. Octets of rows start on whole words.
  __device__ __forceinline__ float bias_in(uint32_t word, const Matrix& matrix, int expert) const {
    const bool in_high_half = (reinterpret_cast<uintptr_t>(matrix.bias.at(expert, places_.nibble)) & 2) != 0;
    const uint32_t half = in_high_half ? word >> 16 : word & 0xffffU;
    const float of_half = matrix.bias_dtype == WD_BF16 ? decode_bits(half, WD_BF16) : decode_bits(half, WD_F16);
    const float bias = matrix.bias_dtype == WD_F32 ? __uint_as_float(word) : of_half;
    return matrix.bias.data != nullptr ? bias : 0;
  }

  // A row's last steps may lie past its end, where a stale byte must not count as a scale: it could be NaN.
  template <int Steps>
  __device__ __forceinline__ void read_metadata(Codes<Steps>& codes, uint32_t column) const {
    for (uint32_t& operands : codes.operands) operands = Widener::kOperand;
    if constexpr (kScalesOperand) {
      const uint32_t lane_column = kScalesArePowers ? 0 : lane_index() % 4 * 8;
      const uint32_t first = metadata() + (column % kBoxColumns + lane_column) / Codec::kSpan;
#pragma unroll
      for (int step = 0; step < Steps; ++step) {
        const auto scale = [&](int which) -> uint32_t {
          return smem<uint8_t>(first + places_.scales[which] + step * kGroupedStepColumns / Codec::kSpan);
        };
        const uint32_t both = scale(0) + (scale(1) << 16);
        const bool inside = int(column + lane_column) + step * kGroupedStepColumns < phase_.columns;
        codes.operands[step] = kScalesArePowers ? both : Widener::operands_with_scales(inside ? both : 0);
      }
    } else if constexpr (loop_of<Codec>().scales_sums) {
      const wd_dtype dtype = scale_dtype_of<Codec>(phase_.halves[0]);
      if (dtype == WD_F32) return read_scales<uint32_t>(codes, column, WD_F32);
      if (dtype == WD_BF16) return read_scales<uint16_t>(codes, column, WD_BF16);
      if (dtype == WD_F16) return read_scales<uint16_t>(codes, column, WD_F16);
      read_scales<uint8_t>(codes, column, WD_E8M0);
    }
  }

  template <class Stored, int Steps>
  __device__ __forceinline__ void read_scales(Codes<Steps>& codes, uint32_t column, wd_dtype dtype) const {
    const int first = phase_.block_at(column - column % kBoxColumns);
#pragma unroll
    for (int step = 0; step < Steps; step += Codec::kSpan / kGroupedStepColumns) {
      const int block = Codec::kSpan == kBoxColumns
                            ? 0
                            : min(phase_.block_at(column + step * kGroupedStepColumns), phase_.last_block) - first;
#pragma unroll
      for (int which = 0; which < 2; ++which) {
        const uint32_t place =
            sizeof(Stored) == 4 ? places_.scales[which]
                                : select_bits(3, places_.scales[which] + first * sizeof(Stored), places_.scales[which]);
        codes.scales[step][which] = decode_bits(smem<Stored>(metadata() + place + block * sizeof(Stored)), dtype);
      }
      if constexpr (Codec::kZeroPoints) {
        const auto both = [&](int which) -> uint32_t {
          return smem<uint8_t>(metadata() + places_.zero_points[which] + 4 * block);
        };
        codes.operands[step] =
            Widener::operands_with_zero_points((both(0) + (both(1) << 16)) >> places_.nibble % 2 * 4 & 0x000f000fU);
      }
    }
  }

  template <int First, int Count, int Steps>
  __device__ __forceinline__ void widen_with_large_powers(Bf16Pairs (&weights)[Count][2], const Codes<Steps>& codes,
                                                          int column) const {
#pragma unroll
    for (int i = 0; i < 2 * Count; ++i) {
      const int step = First + i / 2;
      const uint32_t powers = column + step * kGroupedStepColumns < phase_.columns ? codes.operands[step] : 0;
      weights[i / 2][i % 2] = Widener::octet_with_power(codes.words[step][i % 2], powers >> i % 2 * 16 & 0xffU);
    }
  }

  const GroupedLayout& layout_;
  const GroupedPhase& phase_;
  BufferRing& boxes_;
  RowPlaces& places_;
  PackedRows packed_;
  RowUnits units_;
};

}  // namespace wd::cuda
