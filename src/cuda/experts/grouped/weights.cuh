// A consumer warp's 16 rows of a tile, from their codes in the ring of boxes to BF16 in its registers. It has two
// octets of rows: one of each half where those are gate and up. Quad q holds a row of both, and in a step of 32 columns
// each of its lanes widens eight columns of them.
#pragma once

#include "cuda/experts/grouped/exceptions.cuh"

namespace wd::cuda {

// A consumer thread's rows.
template <int Bits>
struct ThreadRows {
  const GroupedPhase& phase;
  uint32_t thread = fresh_thread_index() - kProducerThreads;

  __device__ uint32_t lane() const { return thread % kWarpSize; }
  __device__ uint32_t octet_in_box(int which) const {
    return phase.gated() ? thread / kWarpSize + which * kGroupedHalfRows / 8 : thread / kWarpSize * 2 + which;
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

// What turns a row's sum into its result.
struct RowExtras {
  float factor;
  float bias;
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
  };

  // Waits for the tile's first box, which brings what holds for whole rows.
  __device__ __forceinline__ WarpWeights(const GroupedPhase& phase, BufferRing& boxes, int expert, int tile,
                                         RowExtras (&extras)[2])
      : phase_(phase), boxes_(boxes), packed_(phase) {
    const ThreadRows<kBits> rows{phase};
    const uint32_t loaded = rows.row_in_octet(rows.lane() % 8);
    lane_codes_ = smem_address((8 * rows.octet_in_box(rows.lane() / 8 % 2) + loaded) * kSwizzleBytes +
                               (rows.lane() / 16 ^ loaded) * 16);
    nibble_ = rows.row_in_octet(rows.lane() / 4);
    boxes.wait_until_full();
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const Matrix& matrix = phase.halves[which];
      const int row = rows.octet_start(tile, which) + nibble_;
      row_metadata_[which] = rows.row_in_box(which) * phase.metadata.pitch;
      zero_points_[which] =
          phase.metadata.zero_points + rows.octet_in_box(which) * phase.metadata.zero_point_pitch + nibble_ / 2;
      scale_skew_[which] = reinterpret_cast<uintptr_t>(matrix.scale_row(expert, row));
      const uint32_t place = metadata() + row_metadata_[which];
      extras[which] = {kShrink, 0};
      if (phase.has_extras) {
        if (matrix.global_scales.data != nullptr) extras[which].factor *= smem<float>(place + phase.metadata.extras);
        const uint32_t skew = reinterpret_cast<uintptr_t>(matrix.bias.at(expert, row)) % 4;
        if (matrix.bias.data != nullptr)
          extras[which].bias = load_real(&smem<uint8_t>(place + phase.metadata.extras + 4 + skew), matrix.bias_dtype);
      }
      if constexpr (Codec::kExceptions) {
        const bool exists = uint32_t(row) < uint32_t(matrix.rows);
        const uint32_t record = place + phase.metadata.exceptions;
        packed_.start(which, exists ? smem<uint8_t>(place + scale_skew_[which] % 4) : 127,
                      exists ? ExceptionRecord{smem<uint32_t>(record), smem<uint32_t>(record + 4)} : ExceptionRecord{});
        extras[which].factor *= packed_.factor(which);
      }
    }
  }

  // Reads the next steps, which start at `column`, and frees each box that it is done with.
  template <int Steps>
  __device__ __forceinline__ Codes<Steps> fetch(uint32_t column) {
    Codes<Steps> codes;
    const uint32_t first_byte = column / (Steps * kGroupedStepColumns) * (16 * Steps * kWords);
    const bool last = column + Steps * kGroupedStepColumns >= uint32_t(phase_.columns);
#pragma unroll
    for (int vector = 0; vector < Steps * kWords; vector += 2) {
      // Only packed steps run on from one box into the next.
      const bool starts = vector == 0;
      const bool ends = vector + 2 == Steps * kWords;
      const uint32_t byte = (first_byte + 16 * vector) % kSwizzleBytes;
      if ((starts || Codec::kExceptions) && byte == 0) boxes_.wait_until_full();
      if (starts) read_metadata(codes, column);
      uint32_t loaded[4];
      load_matrices(loaded, (lane_codes_ ^ byte) + boxes_.buffer() * kWeightBoxBytes);
      for (int i = 0; i < 4; ++i) codes.words[(vector + i / 2) / kWords][i % 2][(vector + i / 2) % kWords] = loaded[i];
      if (((ends || Codec::kExceptions) && byte == kSwizzleBytes - 32) || (ends && last)) {
        fence_async_proxy_shared();  // before TMA overwrites it
        boxes_.pass_as_free();
      }
    }
    return codes;
  }

  // Widens Count of those steps, from step First on.
  template <int First, int Count, int Steps>
  __device__ __forceinline__ void widen(Bf16Pairs (&weights)[Count][2], const Codes<Steps>& codes, int column) {
    if constexpr (kScalesArePowers) {
      uint32_t all = 0;
      for (int step = First; step < First + Count; ++step) all |= codes.operands[step];
      if (!__all_sync(kAllLanes, Widener::are_small_powers(all)))
        return widen_with_large_powers<First>(weights, codes, column);
    }
#pragma unroll
    for (int step = 0; step < Count; ++step) {
      uint32_t operands = codes.operands[First + step];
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
#pragma unroll
    for (int step = 0; step < Count && Codec::kExceptions; ++step)
      packed_.patch(weights[step], column + (First + step) * kGroupedStepColumns);
  }

 private:
  static constexpr int kBoxColumns = kSwizzleBytes * 8 / kBits;

  // An E2M1 code times its scale is exact in BF16, so those scales ride in the widening.
  static constexpr bool kScalesOperand = std::is_same_v<Element, E2m1Element>;
  static constexpr bool kScalesArePowers = kScalesOperand && Codec::kScaleDtype == WD_E8M0;
  static constexpr float kShrink =
      kScalesArePowers ? Widen<E2m1Element>::kPowerShrink : (kScalesOperand ? Widen<E2m1Element>::kShrink : 1);

  __device__ uint32_t metadata() const { return phase_.metadata_offset + boxes_.buffer() * phase_.metadata.bytes; }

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
          return smem<uint8_t>(first + row_metadata_[which] + scale_skew_[which] % 4 +
                               step * kGroupedStepColumns / Codec::kSpan);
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
        const uint32_t skew = sizeof(Stored) == 4 ? 0 : (scale_skew_[which] + first * sizeof(Stored)) % 4;
        codes.scales[step][which] =
            decode_bits(smem<Stored>(metadata() + row_metadata_[which] + skew + block * sizeof(Stored)), dtype);
      }
      if constexpr (Codec::kZeroPoints) {
        const auto both = [&](int which) -> uint32_t {
          return smem<uint8_t>(metadata() + zero_points_[which] + 4 * block);
        };
        codes.operands[step] =
            Widener::operands_with_zero_points((both(0) + (both(1) << 16)) >> nibble_ % 2 * 4 & 0x000f000fU);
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

  const GroupedPhase& phase_;
  BufferRing& boxes_;
  uint32_t lane_codes_;  // in the first box
  uint32_t nibble_;      // the row's place in its octet
  uint32_t row_metadata_[2];
  uint32_t zero_points_[2];
  uint32_t scale_skew_[2];  // the low bits of the row's first scale's address, which say where in its word that lies
  PackedRows packed_;
};

}  // namespace wd::cuda
