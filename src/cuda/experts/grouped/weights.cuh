// A consumer warp's 16 rows of a tile, from their codes in a stage to BF16 in its registers. Quad q holds row q of each
// half, and in a step of 32 columns each of its lanes widens an octet of both.
#pragma once

#include <climits>

#include "cuda/experts/grouped/queue.cuh"
#include "format/widen.h"

namespace wd::cuda {

// Walks over the exceptions of one row of packed BF16, by rising column.
class ExceptionCursor {
 public:
  __device__ __forceinline__ void start(const Exceptions& exceptions, ExceptionRecord record) {
    next_ = record.second;
    left_ = record.listed() == 0 ? kInRecord : int(record.listed_within(exceptions.list_size));
    entry_ = record.first;
    if (left_ != kInRecord || entry_ == 0) advance(exceptions);
  }

  __device__ __forceinline__ void advance(const Exceptions& exceptions) {
    if (left_ == kInRecord) {
      entry_ = next_;
      next_ = 0;
    } else {
      entry_ = left_ == 0 ? 0 : load_global(exceptions.list + next_++);
      left_ = max(left_ - 1, 0);
    }
  }

  // Among the matrix's own columns: one of an earlier shard is negative.
  __device__ int column(const Exceptions& exceptions) const {
    return entry_ == 0 ? INT_MAX : int(entry_ >> 16) - int(exceptions.first_column);
  }
  __device__ uint32_t bits() const { return entry_ & 0xffffU; }

 private:
  static constexpr int kInRecord = -1;
  uint32_t entry_;
  uint32_t next_;
  int left_;
};

// What turns a row's sum into its result.
struct RowExtras {
  float factor;
  float bias;
};

template <class Codec>
class WarpWeights {
 public:
  __device__ WarpWeights(const GroupedPhase& phase, const GroupedStage& stage, int expert, int tile)
      : phase_(phase), stage_(stage) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Matrix& matrix = phase.halves[half];
      const int row = min(max(phase.row_at(kBits, tile, thread_.warp(), half, thread_.lane() / 4), 0), matrix.rows - 1);
      scale_skew_[half] = reinterpret_cast<uintptr_t>(matrix.scale_row(expert, row));
      bias_skew_[half] = reinterpret_cast<uintptr_t>(matrix.bias.at(expert, row)) % 4;
      zero_point_nibble_[half] = row % 8;
    }
  }

  // The first stage brings what holds for the whole row.
  __device__ __forceinline__ void read_extras(uint32_t base, RowExtras (&extras)[2]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Matrix& matrix = phase_.halves[half];
      const uint32_t place = metadata(base, half);
      extras[half] = {kShrink, 0};
      if (matrix.global_scales.data != nullptr) extras[half].factor *= smem<float>(place + stage_.global_scale());
      if (matrix.bias.data != nullptr)
        extras[half].bias = load_real(&smem<uint8_t>(place + stage_.bias() + bias_skew_[half]), matrix.bias_dtype);
      if constexpr (Codec::kExceptions) {
        const int scale = row_scale_[half] = smem<uint8_t>(place + scale_skew_[half] % 4);
        if (scale < kLeastFoldedScale) extras[half].factor *= e8m0_to_float(scale + 127 - kLeastFoldedScale);
        row_operand_[half] = (min(max(scale, kLeastFoldedScale), kMostFoldedScale) + 112) * 0x00800080U;
        const uint32_t record = place + stage_.second_field;
        cursors_[half].start(matrix.exceptions, {smem<uint32_t>(record), smem<uint32_t>(record + 4)});
      }
    }
    if constexpr (Codec::kExceptions) find_next_patch();
  }

  __device__ __forceinline__ void enter_stage(uint32_t base, int column) {
    codes_ = smem_address(base + stage_.weights + (16 * thread_.warp() + thread_.lane() % 16) * stage_.pitch +
                          thread_.lane() / 16 * 16);
    const int first = phase_.block_at(column);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      scales_[half] = metadata(base, half) + (scale_skew_[half] + first * scale_bytes()) % 4 - first * scale_bytes();
      zero_points_[half] = metadata(base, half) + stage_.second_field - 4 * first + zero_point_nibble_[half] / 2;
    }
  }

  template <int Steps>
  struct Codes {
    uint32_t words[Steps][2][Widen<typename Codec::Element>::kWords];
    uint32_t operands[Steps];
  };

  // Reads the stage's next steps, which start at `column`. This is apart from their widening, to hide its latency.
  template <int Steps>
  __device__ __forceinline__ Codes<Steps> fetch(int column) {
    Codes<Steps> codes;
    load_codes(codes.words);
#pragma unroll
    for (int step = 0; step < Steps; ++step) codes.operands[step] = operands_at(column + step * kGroupedStepColumns);
    return codes;
  }

  template <int Steps>
  __device__ __forceinline__ void widen(Bf16Pairs (&weights)[Steps][2], Codes<Steps> codes, int column) {
    auto& [words, operands] = codes;
    if constexpr (kScalesArePowers) {
      if (!__all_sync(kAllLanes, Widener::are_small_powers(operands[0] | operands[Steps - 1]))) {
#pragma unroll
        for (int i = 0; i < 2 * Steps; ++i)
          weights[i / 2][i % 2] = Widener::octet_with_power(words[i / 2][i % 2], operands[i / 2] >> i % 2 * 16 & 0xffU);
        return;
      }
#pragma unroll
      for (uint32_t& pair : operands) pair = Widener::operands_with_small_powers(pair);
    }
#pragma unroll
    for (int i = 0; i < 2 * Steps; ++i) {
      const uint32_t operand = Codec::kExceptions ? row_operand_[i % 2] : doubled_half(operands[i / 2], i % 2);
      weights[i / 2][i % 2] = Widener::octet(words[i / 2][i % 2], operand);
      NanWatch<Element> watch;
      watch.look_at(words[i / 2][i % 2]);
      watch.spoil(weights[i / 2][i % 2]);
    }
    if constexpr (Codec::kExceptions) {
      static_assert(Steps == 1);
      if (next_patch_ < column + kGroupedStepColumns) patch(weights[0], column);
    }
  }

  // The scales of the span that starts at `column`, in a format whose scales multiply the sums.
  __device__ __forceinline__ void read_scales(float (&scales)[2], int column) const {
    const wd_dtype dtype = scale_dtype_of<Codec>(phase_.halves[0]);
    const int offset = block_at(column) * scale_bytes();
    const auto read = [&]<class Stored>(Stored, wd_dtype known) {
      for (int half = 0; half < 2; ++half) scales[half] = decode_bits(smem<Stored>(scales_[half] + offset), known);
    };
    if (dtype == WD_F32) return read(uint32_t{}, WD_F32);
    if (dtype == WD_BF16) return read(uint16_t{}, WD_BF16);
    if (dtype == WD_F16) return read(uint16_t{}, WD_F16);
    read(uint8_t{}, WD_E8M0);
  }

 private:
  using Element = typename Codec::Element;
  using Widener = Widen<Element>;
  static constexpr int kBits = Element::kBits;
  static constexpr int kWords = Widener::kWords;

  // An E2M1 code times its scale is exact in BF16, so those scales ride in the widening.
  static constexpr bool kScalesOperand = std::is_same_v<Element, E2m1Element>;
  static constexpr bool kScalesArePowers = kScalesOperand && Codec::kScaleDtype == WD_E8M0;
  static constexpr float kShrink =
      kScalesArePowers ? Widen<E2m1Element>::kPowerShrink : (kScalesOperand ? Widen<E2m1Element>::kShrink : 1);

  // So does a packed row's, which gives back the very BF16 weights, with room for the exceptions among them. Beyond
  // these scales the operand would overflow, or the weights underflow.
  static constexpr int kLeastFoldedScale = 15;
  static constexpr int kMostFoldedScale = 142;

  __device__ int scale_bytes() const { return dtype_bytes(scale_dtype_of<Codec>(phase_.halves[0])); }
  __device__ uint32_t metadata(uint32_t base, int half) const {
    return base + stage_.metadata + (16 * thread_.warp() + 8 * half + thread_.lane() / 4) * stage_.metadata_pitch;
  }

  // A row's last turn may run past its end, and must not take what lies there for a scale.
  __device__ int block_at(int column) const {
    if constexpr (kScalesOperand) {
      return min(column / uint32_t{Codec::kSpan}, phase_.last_block);
    } else {
      return min(phase_.block_at(column), phase_.last_block);
    }
  }

  template <int Steps>
  __device__ __forceinline__ void load_codes(uint32_t (&words)[Steps][2][kWords]) {
    constexpr int kVectors = Steps * kWords;
#pragma unroll
    for (int vector = 0; vector + 1 < kVectors; vector += 2) {
      uint32_t loaded[4];
      load_matrices(loaded, codes_ + 16 * vector);
      for (int i = 0; i < 4; ++i) words[(vector + i / 2) / kWords][i % 2][(vector + i / 2) % kWords] = loaded[i];
    }
    if constexpr (kVectors % 2 == 1) {
      uint32_t loaded[2];
      load_matrices(loaded, codes_ + 16 * (kVectors - 1));
      for (int half = 0; half < 2; ++half) words[Steps - 1][half][kWords - 1] = loaded[half];
    }
    codes_ += 16 * kVectors;
  }

  // Both halves' operands for the lane's octet of a step. Powers of two stay as they are stored.
  __device__ __forceinline__ uint32_t operands_at(int column) const {
    if constexpr (kScalesOperand) {
      const int block = block_at(kScalesArePowers ? column : column + thread_.lane() % 4 * 8);
      const uint32_t scales = smem<uint8_t>(scales_[0] + block) + (uint32_t{smem<uint8_t>(scales_[1] + block)} << 16);
      return kScalesArePowers ? scales : Widener::operands_with_scales(scales);
    } else if constexpr (Codec::kZeroPoints) {
      const auto nibble = [&](int half) {
        return smem<uint8_t>(zero_points_[half] + 4 * block_at(column)) >> zero_point_nibble_[half] % 2 * 4 & 15U;
      };
      return Widener::operands_with_zero_points(nibble(0) + (nibble(1) << 16));
    } else {
      return Widener::kOperand;
    }
  }

  // The first column at which any of the warp's rows needs more than the widening.
  __device__ __forceinline__ void find_next_patch() {
    const bool has_large_scale = max(row_scale_[0], row_scale_[1]) > kMostFoldedScale;
    const int next =
        min(cursors_[0].column(phase_.halves[0].exceptions), cursors_[1].column(phase_.halves[1].exceptions));
    next_patch_ = __reduce_min_sync(kAllLanes, has_large_scale ? 0 : next);
  }

  __device__ __forceinline__ void patch(Bf16Pairs (&weights)[2], int column) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Exceptions& exceptions = phase_.halves[half].exceptions;
      const int scale = row_scale_[half];
      const auto power = [](int exponent) { return (127 + exponent) * 0x00800080U; };
      if (scale > kMostFoldedScale) {
        const uint32_t rest = scale == 255 ? 0x7fc07fc0U : power(scale - kMostFoldedScale);
        for (uint32_t& pair : weights[half].pair) pair = multiply_pairs(pair, rest);
      }
#pragma unroll 1
      for (; cursors_[half].column(exceptions) < column + kGroupedStepColumns; cursors_[half].advance(exceptions)) {
        const int at = cursors_[half].column(exceptions) - column;
        const uint32_t addend = cursors_[half].bits() << (at & 1) * 16;
        const int index = column < int(exceptions.columns) ? (at >> 1) - int(thread_.lane() % 4 * 4) : -1;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          uint32_t& pair = weights[half].pair[i];
          if (i == index) pair = fma_pairs(addend, power(max(kLeastFoldedScale - scale, 0)), pair);
        }
      }
    }
    find_next_patch();
  }

  const GroupedPhase& phase_;
  const GroupedStage& stage_;
  const ConsumerThread thread_;
  uint32_t scale_skew_[2];  // the low bits of an address, which say where in its word a value lies
  uint32_t bias_skew_[2];
  uint32_t zero_point_nibble_[2];
  uint32_t codes_;
  uint32_t scales_[2];  // where block 0's would be
  uint32_t zero_points_[2];
  int row_scale_[2];
  uint32_t row_operand_[2];
  ExceptionCursor cursors_[2];
  int next_patch_;
};

}  // namespace wd::cuda
