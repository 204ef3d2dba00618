// Widening a step of codes to four vectors of floats. Each element type leaves the columns in the order that costs it
// least, and the inputs are put in that order.
#pragma once

#include <type_traits>

#include "cpu/avx2.h"
#include "cpu/avx2_tables.h"

namespace wd::cpu::avx2 {

// A scale of a fixed one-byte type goes into its weights, since those products are exact. Any other multiplies a sum.
template <class Codec>
constexpr bool kScalesWeights = Codec::kScaleDtype != WD_DTYPE_DEFAULT && !Codec::kExceptions;
template <class Codec>
constexpr bool kScalesSums = Codec::kScaled && !kScalesWeights<Codec>;

constexpr int kScalePrefetchBytes = 128;

// One row, by steps from the first of its vector columns.
template <class Codec>
class RowReader {
 public:
  static constexpr int kStepBytes = kStep * Codec::Element::kBits / 8;

  WD_AVX2_INLINE void start(const Matrix& matrix, int expert, int row, int first_column) {
    codes_ = octet_address<Codec::Element::kBits>(matrix.weights.at(expert, row), first_column);
    if constexpr (Codec::kScaled) scales_ = matrix.scale_row(expert, row);
    if constexpr (kScalesWeights<Codec>) scales_ += matrix.block_column(first_column);
    find_zero_points(matrix, expert, row);
  }

  // Moves on to `row` from the one before.
  WD_AVX2_INLINE void advance(const Matrix& matrix, int expert, int row) {
    codes_ += matrix.weights.row_stride;
    if constexpr (kScalesWeights<Codec> || Codec::Element::kBits == 4) {  // each row has its own scales
      scales_ += matrix.scales.row_stride;
    } else if constexpr (Codec::kScaled) {
      scales_ = matrix.scale_row(expert, row);
    }
    if constexpr (kScalesWeights<Codec>) __builtin_prefetch(scales_ + kScalePrefetchBytes);
    find_zero_points(matrix, expert, row);
  }

  [[nodiscard]] const uint8_t* codes(int64_t step) const { return codes_ + step * kStepBytes; }

  // Where scales go into weights: that of the step's first or second half.
  [[nodiscard]] uint8_t scale_byte(int64_t step, int half) const {
    return scales_[Codec::kSpan == kStep ? step : 2 * step + half];
  }

  // Must precede the steps of each scale block. A multiplication picks the nibble, as a variable shift ties up a
  // register.
  void enter_block(int64_t block) {
    if constexpr (Codec::kZeroPoints) {
      const uint64_t offset = zero_points_[4 * block] * nibble_factor_ & 15 * sizeof(Int4Frames);
      zero_point_ = reinterpret_cast<const Int4Frames*>(reinterpret_cast<const uint8_t*>(&kFramedNibbles) + offset);
    }
  }

  [[nodiscard]] const Int4Frames* zero_point() const {
    return Codec::kZeroPoints ? zero_point_ : &kFramedNibbles[static_cast<int>(Uint4Element::kDefaultZeroPoint)];
  }

  // Where scales multiply sums.
  [[nodiscard]] WD_AVX2_INLINE __m256 scale(wd_dtype dtype, int64_t block) const {
    if (dtype == WD_F32) return _mm256_set1_ps(load_float(scales_ + 4 * block, WD_F32));
    if (dtype == WD_E8M0) return _mm256_set1_ps(kE8m0Values[scales_[block]]);
    const __m256i copies = _mm256_set1_epi16(static_cast<int16_t>(load_bits(scales_ + 2 * block, WD_F16)));
    return dtype == WD_F16 ? _mm256_cvtph_ps(_mm256_castsi256_si128(copies)) : half_of_pairs(copies, 0);
  }

 private:
  void find_zero_points(const Matrix& matrix, int expert, uint32_t row) {
    if constexpr (Codec::kZeroPoints) {
      zero_points_ = matrix.zero_points.at(expert, static_cast<int>(row / 8)) + row % 8 / 2;
      nibble_factor_ = sizeof(Int4Frames) >> row % 2 * 4;
    }
  }

  const uint8_t* codes_ = nullptr;
  const uint8_t* scales_ = nullptr;
  const uint8_t* zero_points_ = nullptr;
  const Int4Frames* zero_point_ = nullptr;
  uint64_t nibble_factor_ = 0;
};

// Widening reads E4M3's NaN as a number, so its codes are watched.
template <class Element>
struct NanLookout {
  static void look_at(const void* /*codes*/) {}
  [[nodiscard]] static bool saw_nan() { return false; }
};

template <>
struct NanLookout<E4m3Element> {
  __m256i largest{};  // of the codes, without their signs

  WD_AVX2_INLINE void look_at(const void* codes) {
    const __m256i bytes = load_256(codes);
    largest = _mm256_max_epu8(largest, _mm256_add_epi8(bytes, bytes));
  }
  [[nodiscard]] WD_AVX2_INLINE bool saw_nan() const {
    return _mm256_movemask_epi8(_mm256_cmpeq_epi8(largest, _mm256_set1_epi8(static_cast<char>(0xfe)))) != 0;
  }
};

// One step of some rows. stage() does what must wait in memory, and the constructor what can stay in registers. Then
// part() gives a row's values over kGain, and input_part() the BF16 inputs that they multiply.
template <class Codec, int Rows, class Element = typename Codec::Element>
struct Widener;

struct WidensInRegisters {
  struct Staged {};
  static constexpr bool kStagesAhead = false;
  static constexpr float kGain = 1;

  static void stage(const void* /*rows*/, int64_t /*step*/, Staged& /*staged*/, auto& /*lookout*/) {}
};

// The parts hold columns 0,2..14, 1,3..15, 16,18..30 and 17,19..31.
struct EvenAndOdd {
  WD_AVX2_INLINE static __m256 input_part(const uint16_t* x, int index) {
    return half_of_pairs(load_256(x + index / 2 * 16), index % 2);
  }
};

template <class Codec, int Rows>
struct Widener<Codec, Rows, Bf16Element> : WidensInRegisters, EvenAndOdd {
  const uint8_t* codes[Rows];

  WD_AVX2_INLINE Widener(const RowReader<Codec>* rows, int64_t step, const Staged& /*staged*/) {
    WD_UNROLLED(int r = 0; r < Rows; ++r) codes[r] = rows[r].codes(step);
  }
  [[nodiscard]] WD_AVX2_INLINE __m256 part(int r, int index) const {
    return half_of_pairs(load_256(codes[r] + index / 2 * sizeof(__m256i)), index % 2);
  }
};

// Two byte shuffles look up 32 BF16 numbers. The first part holds columns 0,4,8,12,1,5,9,13, and the others those plus
// 2, 16 and 18.
template <class Codec, int Rows>
struct Widener<Codec, Rows, E2m1Element> : WidensInRegisters {
  __m256i pairs[Rows][2];

  WD_AVX2_INLINE Widener(const RowReader<Codec>* rows, int64_t step, const Staged& /*staged*/) {
    const __m256i shifts = _mm256_setr_epi64x(0, 0, 4, 4);
    WD_UNROLLED(int r = 0; r < Rows; ++r) {
      const __m256i codes = _mm256_srlv_epi64(load_128_twice(rows[r].codes(step)), shifts) & _mm256_set1_epi8(15);
      WD_UNROLLED(int half = 0; half < 2; ++half) {
        const NibbleTable& table =
            (Codec::kScaleDtype == WD_E8M0 ? kMxfp4Tables : kNvfp4Tables)[rows[r].scale_byte(step, half)];
        const __m256i low = _mm256_shuffle_epi8(load_128_twice(table.low.data()), codes);
        const __m256i high = _mm256_shuffle_epi8(load_128_twice(table.high.data()), codes);
        pairs[r][half] = half == 0 ? _mm256_unpacklo_epi8(low, high) : _mm256_unpackhi_epi8(low, high);
      }
    }
  }
  [[nodiscard]] WD_AVX2_INLINE __m256 part(int r, int index) const {
    return half_of_pairs(pairs[r][index / 2], index % 2);
  }

  WD_AVX2_INLINE static __m256 input_part(const uint16_t* x, int index) {
    const __m256i both =
        _mm256_permutevar8x32_epi32(load_256(x + index / 2 * 16), _mm256_setr_epi32(0, 2, 4, 6, 1, 3, 5, 7));
    const __m256 even = half_of_pairs(both, 0);
    const __m256 odd = half_of_pairs(both, 1);
    return index % 2 == 0 ? _mm256_permute2f128_ps(even, odd, 0x20) : _mm256_permute2f128_ps(even, odd, 0x31);
  }
};

// A lane holds four codes, and part i takes the i-th. With every other bit fixed, and the exponent that makes its last
// place 1, a code differs from the zero point in the same frame by exactly its value.
template <class Codec, int Rows>
struct Widener<Codec, Rows, Uint4Element> : WidensInRegisters {
  // Shifting the upper two down halves the constants. But zero points of four rows would crowd the registers then.
  static constexpr int kInPlace = Codec::kZeroPoints && Rows == kRowGroup ? 4 : 2;
  __m256i codes[Rows];
  const Int4Frames* zeros[Rows];

  WD_AVX2_INLINE Widener(const RowReader<Codec>* rows, int64_t step, const Staged& /*staged*/) {
    WD_UNROLLED(int r = 0; r < Rows; ++r) {
      const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(rows[r].codes(step)));
      codes[r] = _mm256_castps_si256(in_register(_mm256_castsi256_ps(_mm256_cvtepu16_epi32(bytes))));
      const Int4Frames* zero = rows[r].zero_point();
      if constexpr (Codec::kZeroPoints) asm volatile("" : "+r"(zero));  // or each block copies them to the stack
      zeros[r] = zero;
    }
  }
  [[nodiscard]] WD_AVX2_INLINE __m256 part(int r, int index) const {
    const __m256i lanes = index < kInPlace ? codes[r] : _mm256_srli_epi32(codes[r], 8);
    const __m256 framed =
        _mm256_or_ps(_mm256_castsi256_ps(lanes), _mm256_set1_ps(kFramedNibbles[0][index % kInPlace][0]));
    return framed - _mm256_load_ps((*zeros[r])[index % kInPlace].data());
  }

  WD_AVX2_INLINE static __m256 input_part(const uint16_t* x, int index) {
    const __m256 low = _mm256_castsi256_ps(_mm256_permute2x128_si256(load_256(x), load_256(x + 16), 0x20));
    const __m256 high = _mm256_castsi256_ps(_mm256_permute2x128_si256(load_256(x), load_256(x + 16), 0x31));
    const __m256 pairs = index < 2 ? _mm256_shuffle_ps(low, high, 0x88) : _mm256_shuffle_ps(low, high, 0xdd);
    return half_of_pairs(_mm256_castps_si256(pairs), index % 2);
  }
};

// The FP16 numbers wait in memory, from which AMD's cores convert twice as fast as from halves of a register.
template <int Vectors>
struct WidensThroughF16 {
  struct Staged {
    __m256i vectors[Vectors];

    WD_AVX2_INLINE void hold(int vector, __m256i values) {
      vectors[vector] = values;
      asm("" : "+m"(vectors[vector]));
    }
    [[nodiscard]] WD_AVX2_INLINE __m256 converted(int vector, int half) const {
      return _mm256_cvtph_ps(reinterpret_cast<const __m128i*>(&vectors[vector])[half]);
    }
  };
  static constexpr bool kStagesAhead = true;  // by a step, or the conversions clog the queue while the stores land
};

// Moved into the fields of an FP16 number, a code keeps its subnormals.
template <class Codec, int Rows>
struct Widener<Codec, Rows, E4m3Element> : WidensThroughF16<2 * Rows>, EvenAndOdd {
  using Staged = typename Widener::WidensThroughF16::Staged;
  static constexpr float kGain = kScalesWeights<Codec> ? 1 : kE4m3Gain;
  const Staged& held;
  __m256 factors[Rows];

  WD_AVX2_INLINE static void stage(const RowReader<Codec>* rows, int64_t step, Staged& staged, auto& lookout) {
    const __m256i fields = _mm256_set1_epi16(static_cast<int16_t>(0xbf80));
    WD_UNROLLED(int r = 0; r < Rows; ++r) {
      const __m256i bytes = load_256(rows[r].codes(step));
      lookout.look_at(rows[r].codes(step));
      staged.hold(2 * r, _mm256_maddubs_epi16(_mm256_set1_epi16(128), bytes) & fields);  // the low byte, signed, << 7
      staged.hold(2 * r + 1, _mm256_srai_epi16(bytes, 1) & fields);
    }
  }
  WD_AVX2_INLINE Widener(const RowReader<Codec>* rows, int64_t step, const Staged& staged) : held(staged) {
    if constexpr (kScalesWeights<Codec>) {
      WD_UNROLLED(int r = 0; r < Rows; ++r) factors[r] = _mm256_set1_ps(kMxfp8Factors[rows[r].scale_byte(step, 0)]);
    }
  }
  [[nodiscard]] WD_AVX2_INLINE __m256 part(int r, int index) const {
    const __m256 values = held.converted(2 * r + index % 2, index / 2);
    if constexpr (kScalesWeights<Codec>) return values * factors[r];
    return values;
  }
};

// The codes have FP16's bias. Part i holds pair i of each octet, as the step's words do. A step has only half a vector
// of each word, so two rows share the vectors.
template <class Codec, int Rows>
struct Widener<Codec, Rows, Packed12Element> : WidensThroughF16<2 * Rows> {
  using Staged = typename Widener::WidensThroughF16::Staged;
  static constexpr float kGain = 1;
  const Staged& held;

  WD_AVX2_INLINE static void stage(const RowReader<Codec>* rows, int64_t step, Staged& staged, auto& /*lookout*/) {
    static_assert(Rows % 2 == 0);
    const __m256i sign = _mm256_set1_epi16(-0x8000);
    WD_UNROLLED(int r = 0; r < Rows; r += 2) {
      __m256i words[Packed12Element::kWords];
      WD_UNROLLED(int i = 0; i < Packed12Element::kWords; ++i) {
        words[i] = _mm256_loadu2_m128i(reinterpret_cast<const __m128i*>(rows[r + 1].codes(step)) + i,
                                       reinterpret_cast<const __m128i*>(rows[r].codes(step)) + i);
        staged.hold(2 * r + i, (words[i] & sign) | (_mm256_slli_epi16(words[i], 3) & _mm256_set1_epi16(0x3ff8)));
      }
      // Pair 3 comes from the gaps of all three words. Its lowest bits lie in the other half of the last.
      const __m256i swap = _mm256_broadcastsi128_si256(_mm_set_epi64x(0x0d0c0f0e09080b0a, 0x0504070601000302));
      const __m256i low = _mm256_srli_epi16(_mm256_shuffle_epi8(words[2], swap), 9) & _mm256_set1_epi16(0x0038);
      const __m256i middle = _mm256_srli_epi16(words[0], 5) & _mm256_set1_epi16(0x03c0);
      const __m256i high = _mm256_srli_epi16(words[1], 1) & _mm256_set1_epi16(0x3c00);
      staged.hold(2 * r + 3, (_mm256_slli_epi16(words[2], 4) & sign) | low | middle | high);
    }
  }
  Widener(const RowReader<Codec>* /*rows*/, int64_t /*step*/, const Staged& staged) : held(staged) {}
  [[nodiscard]] WD_AVX2_INLINE __m256 part(int r, int index) const { return held.converted(r / 2 * 4 + index, r % 2); }

  WD_AVX2_INLINE static __m256 input_part(const uint16_t* x, int index) {
    const __m256i even = _mm256_permute2x128_si256(load_256(x), load_256(x + 16), 0x20);  // octets 0 and 2
    const __m256i odd = _mm256_permute2x128_si256(load_256(x), load_256(x + 16), 0x31);
    const __m256i pairs = index < 2 ? _mm256_unpacklo_epi32(even, odd) : _mm256_unpackhi_epi32(even, odd);
    return _mm256_castsi256_ps(index % 2 == 0 ? _mm256_unpacklo_epi16(__m256i{}, pairs)
                                              : _mm256_unpackhi_epi16(__m256i{}, pairs));
  }
};

}  // namespace wd::cpu::avx2
