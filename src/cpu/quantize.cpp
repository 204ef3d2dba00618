#include "cpu/quantize.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "cpu/bf16_vector.h"
#include "cpu/for_each_row.h"
#include "cpu/portable.h"
#include "format/formats.h"

namespace wd {
namespace {
struct VectorTeam : SoloTeam {};
}  // namespace

// As signed numbers, the codes of one sign order by size, and those of the other lie under zero.
template <>
Extent extent_of<VectorTeam>(const Plane& dense, int expert, Span rows, Span columns) {
  cpu::Bf16Vector negative{};
  cpu::Bf16Vector positive{};
  for (int row = rows.begin; row < rows.end; ++row) {
    for (int column = columns.begin; column < columns.end; column += kOctet) {
      const cpu::Bf16Vector codes = cpu::load_vector(dense.at(expert, row), column);
      negative = cpu::larger(negative, codes ^ INT16_MIN);
      positive = cpu::larger(positive, codes);
    }
  }
  return {static_cast<uint32_t>(cpu::largest_of(negative)), static_cast<uint32_t>(cpu::largest_of(positive))};
}

namespace cpu {
namespace {

// What quantize_octet() does, as loops over a slice that compilers vectorise.
template <class Codec>
void quantize_slice(const QuantizeJob& job, int expert, int row, Span columns) {
  using Element = typename Codec::Element;
  constexpr bool kCentred = std::is_same_v<Element, Uint4Element>;
  const Matrix& matrix = job.matrix;
  const int count = columns.end - columns.begin;
  const float global_scale = matrix.global_scale(expert);
  Slice scales;
  Slice zero_points;
  for (int column = columns.begin; column < columns.end;) {
    const Span block =
        block_span(matrix.block_column(column), matrix.block_columns_log2, matrix.column_offset, columns.end);
    const float scale = scale_at<Codec>(matrix, expert, row, column) * global_scale;
    const float zero_point = zero_point_at<Codec>(matrix, expert, row, column);
    for (; column < block.end; column += kOctet) {
      std::fill_n(&scales[column - columns.begin], kOctet, scale);
      if (kCentred) std::fill_n(&zero_points[column - columns.begin], kOctet, zero_point);
    }
  }
  const auto* weights = reinterpret_cast<const uint16_t*>(job.dense.at(expert, row)) + columns.begin;
  std::array<uint32_t, kSliceColumns> codes;
  for (int i = 0; i < count; ++i) {
    const float value = bf16_to_float(weights[i]) / scales[i];
    codes[i] = Encoder<Element>::encode(kCentred ? value + zero_points[i] : value);
  }
  uint8_t* bytes = octet_address<Element::kBits>(matrix.weights.at(expert, row), columns.begin);
  for (int i = 0; i < count * Element::kBits / 8; ++i) {
    bytes[i] = Element::kBits == 8 ? codes[i] : codes[2 * i] | codes[2 * i + 1] << 4;
  }
}

template <class Codec>
void quantize_row(const QuantizeJob& job, int expert, int row) {
  const int columns = job.matrix.columns;
  if constexpr (Codec::kScaled) {
    for (int column = 0; column < columns; column += kSliceColumns) {
      quantize_slice<Codec>(job, expert, row, {column, std::min(columns, column + kSliceColumns)});
    }
  } else {
    std::memmove(octet_address<16>(job.matrix.weights.at(expert, row), 0), job.dense.at(expert, row),
                 columns * sizeof(uint16_t));
  }
}

template <class Codec>
void quantize_as(const wd_context& context, const QuantizeJob& job) {
  if (job.matrix.global_scales.data != nullptr) {
    for_each_row(context, job, 1,
                 [&](int expert, int /*row*/) { quantize_global_scale<Codec, VectorTeam>(job, expert); });
  }
  if constexpr (Codec::kScaled) {
    const ScaleTasks<Codec> tasks(job.matrix);
    for_each_row(context, job, tasks.rows(), [&](int expert, int row) {
      for (int block = 0; block < tasks.block_columns; ++block)
        quantize_scales<Codec, VectorTeam>(job, expert, row, block);
    });
  }
  for_each_row(context, job, job.matrix.rows, [&](int expert, int row) { quantize_row<Codec>(job, expert, row); });
}

}  // namespace

void quantize(const wd_context& context, const QuantizeJob& job) {
  with_checkpoint_codec(job.format, [&]<class Codec>(Codec) { quantize_as<Codec>(context, job); });
}

void dequantize(const wd_context& context, const QuantizeJob& job) {
  const Kernels kernels = choose_kernels(instruction_set(context), job.format);
  for_each_row(context, job, job.matrix.rows, [&](int expert, int row) { kernels.dequantize_row(job, expert, row); });
}

}  // namespace cpu
}  // namespace wd
