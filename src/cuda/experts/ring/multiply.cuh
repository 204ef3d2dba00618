// One warp's arithmetic on a strip: its quarter of each unit, times the inputs of up to 32 pairs.
//
// Quad q of the warp holds rows q, q + 8 and so on, and pairs q, q + 8 and so on. In each step of 32 columns, lane t of
// a quad takes octet t, as in stage.cuh. A tile is 8 rows of each half of the strip.
#pragma once

#include "cuda/experts/ring/queue.cuh"
#include "format/widen.h"

namespace wd::cuda {

template <class Codec>
struct QuarterShape {
  using Element = typename Codec::Element;
  static constexpr int kBits = Element::kBits;
  static constexpr int kColumns = unit_columns(kBits) / kWarpgroupWarps;
  static constexpr int kSteps = kColumns / kRingStepColumns;
  static constexpr int kStepVectors = kBits / 4;

  // An E2M1 code times its scale is exact in BF16, so those scales ride in the widening. Others multiply the sums.
  static constexpr bool kScalesOperand = std::is_same_v<Element, E2m1Element>;
  static constexpr bool kScalesArePowers = kScalesOperand && Codec::kScaleDtype == WD_E8M0;
  static constexpr bool kScalesSums = Codec::kScaled && !kScalesOperand;
  static constexpr float kShrink =
      kScalesArePowers ? Widen<E2m1Element>::kPowerShrink : (kScalesOperand ? Widen<E2m1Element>::kShrink : 1);

  // A row's scales are dealt out over the lanes of its quad: lane t holds spans t and t + 4.
  static constexpr int kSpan = Codec::kScaled && Codec::kSpan < kColumns ? Codec::kSpan : kColumns;
  static constexpr int kSpans = kColumns / kSpan;
  static constexpr int kLaneSpans = ceil_div(kSpans, 4);

  // Scaling once for the whole quarter takes a second set of sums, for which only a warpgroup of 16 pairs has the
  // registers.
  static constexpr bool kScalesQuarter =
      kScalesSums && kSpans == 1 && most_warpgroup_pairs(kBits, Codec::kScaleDtype) == 16;
  static constexpr bool kScalesSteps = kScalesSums && !kScalesQuarter;
};

// Where the metadata of a lane's rows lie, in a stage.
struct LaneMetadata {
  uint32_t scales[4];
  uint32_t zero_points[4];
  int zero_point_shift;
};

template <class Codec, int Tiles>
class QuarterScales {
 public:
  using Shape = QuarterShape<Codec>;
  using Widener = Widen<typename Codec::Element>;

  __device__ __forceinline__ QuarterScales(const Matrix& matrix, const LaneMetadata& metadata, int column, int lane)
      : lane_(lane) {
    const int block = matrix.block_column(column + lane_ % 4 % Shape::kSpans * Shape::kSpan);
    if constexpr (Shape::kScalesSums) {
      const wd_dtype dtype = scale_dtype_of<Codec>(matrix);
      if (dtype == WD_F32) {
        decode_factors<uint32_t>(metadata, block, WD_F32);
      } else if (dtype == WD_BF16) {
        decode_factors<uint16_t>(metadata, block, WD_BF16);
      } else if (dtype == WD_F16) {
        decode_factors<uint16_t>(metadata, block, WD_F16);
      } else {
        decode_factors<uint8_t>(metadata, block, WD_E8M0);
      }
    }
    const auto both_halves = [](const uint32_t (&rows)[4], int tile, int byte) {
      return shared_at<uint8_t>(rows[tile] + byte) + (uint32_t{shared_at<uint8_t>(rows[Tiles + tile] + byte)} << 16);
    };
#pragma unroll
    for (int i = 0; i < Tiles * Shape::kLaneSpans; ++i) {
      uint32_t& operands = operands_[i % Tiles][i / Tiles];
      if constexpr (Shape::kScalesArePowers) {
        operands = both_halves(metadata.scales, i, block);
      } else if constexpr (Shape::kScalesOperand) {
        operands = Widener::operands_with_scales(both_halves(metadata.scales, i % Tiles, block + i / Tiles * 4));
      } else if constexpr (Codec::kZeroPoints) {
        const uint32_t bytes = both_halves(metadata.zero_points, i, 4 * block);
        operands = Widener::operands_with_zero_points(bytes >> metadata.zero_point_shift & 0x000f000fU);
      }
    }
  }

  // Whether one multiplication can widen and scale. It gives the same values as two.
  __device__ __forceinline__ bool allow_quick_widening() const {
    if constexpr (!Shape::kScalesArePowers) return true;
    return __all_sync(kAllLanes, Widen<E2m1Element>::are_small_powers(operands_[0][0] | operands_[Tiles - 1][0]));
  }

  __device__ __forceinline__ float factor(int rows, int step) const {
    return Shape::kSpans == 1 ? factors_[rows] : __shfl_sync(kAllLanes, factors_[rows], step, 4);
  }

  // The lane's octets of a tile's two halves.
  template <bool Quick, int Words>
  __device__ __forceinline__ void widen(Bf16Pairs (&weights)[2], const uint32_t (&words)[2 * Tiles][Words], int tile,
                                        int step) const {
    uint32_t operands = Widener::kOperand;
    if constexpr (Shape::kScalesOperand || Codec::kZeroPoints) {
      const int span = (step * kRingStepColumns + lane_ % 4 * 8) / Shape::kSpan;
      operands = step * Shape::kSpans < 4 * Shape::kSteps ? operands_[tile][0] : operands_[tile][Shape::kLaneSpans - 1];
      if constexpr (Shape::kScalesArePowers && Quick) operands = Widener::operands_with_small_powers(operands);
      if constexpr (Shape::kSpans > 1)
        operands = __shfl_sync(kAllLanes, operands, Shape::kSpan == kRingStepColumns ? step : span, 4);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if constexpr (Shape::kScalesArePowers && !Quick) {
        weights[half] = Widener::octet_with_power(words[half * Tiles + tile], operands >> 16 * half & 0xffU);
      } else {
        weights[half] = Widener::octet(words[half * Tiles + tile], doubled_half(operands, half));
      }
    }
  }

 private:
  template <class T>
  __device__ __forceinline__ void decode_factors(const LaneMetadata& metadata, int block, wd_dtype dtype) {
#pragma unroll
    for (int rows = 0; rows < 2 * Tiles; ++rows)
      factors_[rows] = decode_bits(shared_at<T>(metadata.scales[rows] + block * sizeof(T)), dtype);
  }

  uint32_t lane_;
  float factors_[2 * Tiles];
  uint32_t operands_[Tiles][Shape::kLaneSpans];
};

// The sums have the mma's layout: (low half, pair 2t), (low half, pair 2t + 1), then the same for the high half.
template <class Codec, int Tiles, int QuadPairs>
class StripSums {
 public:
  float sums[QuadPairs][Tiles][4] = {};

  __device__ StripSums(int quarter, int lane) : quarter_(quarter), lane_(lane) {}

  // Brings the next eight pairs' sums to the front, since registers cannot be indexed.
  __device__ __forceinline__ void move_down() {
#pragma unroll
    for (int i = 0; i < (QuadPairs - 1) * Tiles * 4; ++i)
      sums[i / 4 / Tiles][i / 4 % Tiles][i % 4] = sums[i / 4 / Tiles + 1][i / 4 % Tiles][i % 4];
  }

  __device__ __forceinline__ void add(const RingPhase& phase, const StageSpan& span, int strip, int first_pair,
                                      int pairs) {
    uint32_t weights = span.weights + strip * span.units * kUnitBytes;
    uint32_t inputs[QuadPairs];
#pragma unroll
    for (int i = 0; i < QuadPairs; ++i) {
      inputs[i] = span.inputs + (first_pair + min(8 * i + int(lane_ / 4), pairs - 1)) * input_pitch(kBits, span.units) +
                  quarter_ * Shape::kColumns * 2 + lane_ % 4 * 16;
    }
    const uint32_t table = span.field_tables + strip * phase.field_table_bytes;
    const LaneMetadata metadata = find_metadata(table);
    const ExceptionRecord record = find_exceptions(table);
    int step = (span.first_unit * kWarpgroupWarps + quarter_) * Shape::kSteps;
    const int end = min(phase.steps, step + span.units * kWarpgroupWarps * Shape::kSteps);
#pragma unroll 1
    for (; step < end; step += kWarpgroupWarps * Shape::kSteps) {
      const Scales scales(phase.halves[0], metadata, step * kRingStepColumns, lane_);
      float unscaled[QuadPairs][Tiles][4] = {};
      auto& into = Shape::kScalesQuarter ? unscaled : sums;
      if (kHasQuickLoop && scales.allow_quick_widening() && (Shape::kSteps == 1 || step + Shape::kSteps <= end)) {
#pragma unroll(kUnrolledSteps)
        for (int i = 0; i < Shape::kSteps; ++i) add_step<true>(into, scales, weights, inputs, i);
      } else {
#pragma unroll 1
        for (int i = 0; i < min(Shape::kSteps, end - step); ++i) add_step<false>(into, scales, weights, inputs, i);
      }
#pragma unroll
      for (int i = 0; i < QuadPairs * Tiles * 4 && Shape::kScalesQuarter; ++i) {
        const int tile = i / 4 % Tiles;
        float& sum = sums[i / 4 / Tiles][tile][i % 4];
        sum = fmaf(unscaled[i / 4 / Tiles][tile][i % 4], scales.factor(i % 4 / 2 * Tiles + tile, 0), sum);
      }
      if constexpr (Codec::kExceptions) {
        const int column = step * kRingStepColumns;
        const int columns = min(Shape::kSteps, end - step) * kRingStepColumns;
        const uint32_t first = phase.halves[lane_ % 4 >= Tiles].exceptions.first_column + column;
        add_exceptions(record.first, first, columns, span, pairs, inputs[0]);
        add_exceptions(record.second, first, columns, span, pairs, inputs[0]);
      }
      weights += kUnitBytes;
#pragma unroll
      for (uint32_t& place : inputs) place += 2 * unit_columns(kBits);
    }
  }

 private:
  using Shape = QuarterShape<Codec>;
  using Scales = QuarterScales<Codec, Tiles>;
  using Element = typename Codec::Element;
  static constexpr int kBits = Shape::kBits;
  static constexpr int kWords = Widen<Element>::kWords;
  static constexpr int kUnitBytes = Tiles * kTileRows * unit_bytes(kBits);
  // Unrolled any further, large groups would run out of registers.
  static constexpr int kTwoPairsSteps = Shape::kScalesSteps ? (Codec::kZeroPoints ? 1 : 2) : Shape::kSteps;
  static constexpr int kManyPairsSteps = QuadPairs == 3 ? 2 : 1;
  static constexpr int kUnrolledSteps =
      QuadPairs == 1 ? Shape::kSteps : (QuadPairs == 2 ? kTwoPairsSteps : kManyPairsSteps);
  // In MXFP8's largest groups the two loops do the same, and having both would spill.
  static constexpr bool kHasQuickLoop = kBits != 8 || Shape::kSpans == 1 || QuadPairs < 4;

  __device__ __forceinline__ LaneMetadata find_metadata(uint32_t table) const {
    LaneMetadata metadata{};
    const uint32_t quad = lane_ / 4;
    if constexpr (Codec::kScaled) load_shared(metadata.scales, shared_address(table + field_entry(kScalesField, quad)));
    if constexpr (Codec::kZeroPoints) {
      load_shared(metadata.zero_points, shared_address(table + field_entry(kZeroPointsField, quad)));
      // A word holds eight rows' zero points, and a strip starts at a multiple of eight.
#pragma unroll
      for (uint32_t& place : metadata.zero_points) place += quad / 2;
      metadata.zero_point_shift = quad % 2 * 4;
    }
    return metadata;
  }

  // Lane t of a quad looks after the quad's row in the t-th eight. A row with a list is left to the epilogue.
  __device__ __forceinline__ ExceptionRecord find_exceptions(uint32_t table) const {
    if (!Codec::kExceptions || lane_ % 4 >= 2 * Tiles) return {};
    const auto record =
        shared_at<ExceptionRecord>(shared_at<uint32_t>(table + kExceptionsField * kFieldTableBytes + 4 * lane_));
    return record.listed() == 0 ? record : ExceptionRecord{};
  }

  // Adds the lanes' entries that lie in this quarter, whose inputs are at hand. Few do.
  __device__ __forceinline__ void add_exceptions(uint32_t entry, uint32_t first_column, uint32_t columns,
                                                 const StageSpan& span, int pairs, uint32_t lane_inputs) {
    entry = entry != 0 && (entry >> 16) - first_column < columns ? entry - (first_column << 16) : 0;
    if (!__any_sync(kAllLanes, entry != 0)) return;
    const uint32_t first_inputs = __shfl_sync(kAllLanes, lane_inputs, 0);
#pragma unroll
    for (int rows = 0; rows < 2 * Tiles; ++rows) {
      const uint32_t mine = __shfl_sync(kAllLanes, entry, rows, 4);
#pragma unroll
      for (int i = 0; i < 2 * QuadPairs; ++i) {
        const int pair = min(i / 2 * 8 + int(lane_ % 4) * 2 + i % 2, pairs - 1);
        const uint16_t x = shared_at<uint16_t>(first_inputs + pair * input_pitch(kBits, span.units) + (mine >> 16) * 2);
        float& sum = sums[i / 2][rows % Tiles][rows / Tiles * 2 + i % 2];
        if (mine != 0) sum = fmaf(bf16_to_float(uint16_t(mine)), bf16_to_float(x), sum);
      }
    }
  }

  // Where TMA puts a byte of a row: vector v of its box changes places with vector v ^ row % 8.
  __device__ __forceinline__ uint32_t place(uint32_t unit, int row, int vector, int lane_byte) const {
    const auto swizzled = [&](uint32_t byte) {
      return byte / kBoxBytes * (Tiles * kTileRows * kBoxBytes) + row * kBoxBytes + (byte % kBoxBytes ^ row % 8 * 16);
    };
    const uint32_t first = quarter_ * (unit_bytes(kBits) / kWarpgroupWarps) + lane_byte;
    if constexpr (kBits == 12) return shared_address(unit + swizzled(first + 16 * vector));
    return shared_address((unit + swizzled(first)) ^ 16 * vector);
  }

  __device__ __forceinline__ void load_octets(uint32_t (&words)[2 * Tiles][kWords], uint32_t unit, int step) const {
    if constexpr (kWords % 2 == 1) {
#pragma unroll
      for (int word = 0; word < kWords; ++word) {
        uint32_t loaded[2 * Tiles];
        load_matrices(loaded, place(unit, lane_ % (Tiles * kTileRows), step * kWords + word, 0));
        for (int rows = 0; rows < 2 * Tiles; ++rows) words[rows][word] = loaded[rows];
      }
    } else {
      const uint32_t first = place(unit, lane_ / 4, step * kWords, lane_ % 4 * kBits);
#pragma unroll
      for (int rows = 0; rows < 2 * Tiles; ++rows) load_shared(words[rows], first + rows * 8 * kBoxBytes);
    }
  }

  template <bool Quick>
  __device__ __forceinline__ void add_step(float (&totals)[QuadPairs][Tiles][4], const Scales& scales, uint32_t unit,
                                           const uint32_t (&inputs)[QuadPairs], int step) {
    uint32_t words[2 * Tiles][kWords];
    load_octets(words, unit, step);
    Bf16Pairs weights[Tiles][2];
    float factors[Tiles][2];
#pragma unroll
    for (int tile = 0; tile < Tiles; ++tile) {
      scales.template widen<Quick>(weights[tile], words, tile, step);
      for (int half = 0; half < 2 && Shape::kScalesSteps; ++half)
        factors[tile][half] = scales.factor(half * Tiles + tile, step);
    }
#pragma unroll
    for (int pair = 0; pair < QuadPairs; ++pair) {
      Bf16Pairs x;
      load_shared(x.pair, shared_address(inputs[pair] + step * kRingStepColumns * 2));
#pragma unroll
      for (int tile = 0; tile < Tiles; ++tile) {
        const auto& [low, high] = weights[tile];
        float (&total)[4] = totals[pair][tile];
        float unscaled[4] = {};
        float (&into)[4] = Shape::kScalesSteps ? unscaled : total;
        mma(into, low.pair[0], high.pair[0], low.pair[1], high.pair[1], x.pair[0], x.pair[1]);
        mma(into, low.pair[2], high.pair[2], low.pair[3], high.pair[3], x.pair[2], x.pair[3]);
        if constexpr (Shape::kScalesSteps) {
          for (int i = 0; i < 4; ++i) total[i] = fmaf(unscaled[i], factors[tile][i / 2], total[i]);
        }
      }
    }
  }

  int quarter_;
  uint32_t lane_;
};

}  // namespace wd::cuda
