#include "cpu/portable.h"

#include <algorithm>

#include "format/formats.h"

namespace wd::cpu {
namespace {

Lanes dot_lanes(const float* weights, float zero_point, const uint16_t* x, int count) {
  Lanes lanes{};
  for (const float* end = weights + count; weights < end; weights += kOctet, x += kOctet) {
#pragma GCC unroll 1  // left as a loop, this is what becomes the vector
    for (int i = 0; i < kOctet; ++i) lanes[i] += (weights[i] - zero_point) * bf16_to_float(x[i]);
  }
  return lanes;
}

// A loop over whole bytes with nothing else in it, which compilers vectorise.
template <class Element>
void decode_slice(const uint8_t* row, Span columns, Slice& values) {
  const uint8_t* bytes = octet_address<Element::kBits>(row, columns.begin);
  const int count = columns.end - columns.begin;
  if constexpr (Element::kBits == 4) {
    for (int i = 0; i < count / 2; ++i) {
      values[2 * i] = centred_value<Element>(bytes[i] & 15U, 0);
      values[2 * i + 1] = centred_value<Element>(bytes[i] >> 4, 0);
    }
  } else {
    for (int i = 0; i < count; ++i) values[i] = centred_value<Element>(code_at<Element>(bytes, i), 0);
  }
}

template <class Codec>
void add_slice(const Tile& tile, int row, Span columns, std::span<Lanes> sums) {
  const Matrix& matrix = tile.matrix;
  Slice weights;
  decode_slice<typename Codec::Element>(matrix.weights.at(tile.expert, row), columns, weights);
  for (int begin = columns.begin; begin < columns.end;) {
    const int block_end = Codec::kScaled ? block_span(matrix.block_column(begin), matrix.block_columns_log2,
                                                      matrix.column_offset, matrix.columns)
                                               .end
                                         : columns.end;
    const int count = std::min(columns.end, block_end) - begin;
    const float scale = scale_at<Codec>(matrix, tile.expert, row, begin);
    const float zero_point = zero_point_at<Codec>(matrix, tile.expert, row, begin);
    for (size_t input = 0; input < sums.size(); ++input) {
      const Lanes lanes = dot_lanes(&weights[begin - columns.begin], zero_point, tile.inputs[input] + begin, count);
      for (int i = 0; i < kOctet; ++i) sums[input][i] += lanes[i] * scale;
    }
    begin += count;
  }
}

template <class Codec>
void add_columns_as(const Tile& tile, Span rows, Span columns, Dots& dots) {
  std::array<Lanes, kMaxTileInputs> storage;
  const std::span sums(storage.data(), tile.inputs.size());
  for (int row = rows.begin; row < rows.end; ++row) {
    std::ranges::fill(sums, Lanes{});
    for (int begin = columns.begin; begin < columns.end; begin += kSliceColumns) {
      add_slice<Codec>(tile, row, {begin, std::min(columns.end, begin + kSliceColumns)}, sums);
    }
    for (size_t input = 0; input < sums.size(); ++input) dots[input][row - tile.rows.begin] += sum_of(sums[input]);
  }
}

template <class Codec>
void dequantize_columns_as(const QuantizeJob& job, int dense_expert, int row, Span columns) {
  for (int column = columns.begin; column < columns.end; column += kOctet) {
    dequantize_octet<Codec>(job, dense_expert, row, column);
  }
}

void multiply(const Tile& tile, Dots& dots) {
  for (size_t input = 0; input < tile.inputs.size(); ++input) dots[input].fill(0);
  add_columns(tile, tile.rows, {0, tile.matrix.columns}, dots);
  add_exceptions(tile, dots);
}

void dequantize_row(const QuantizeJob& job, int dense_expert, int row) {
  dequantize_columns(job, dense_expert, row, {0, job.matrix.columns});
}

}  // namespace

void add_columns(const Tile& tile, Span rows, Span columns, Dots& dots) {
  if (columns.begin == columns.end) return;
  with_codec(tile.format, [&]<class Codec>(Codec) { add_columns_as<Codec>(tile, rows, columns, dots); });
}

void add_exceptions(const Tile& tile, Dots& dots) {
  const Exceptions& exceptions = tile.matrix.exceptions;
  if (exceptions.records.data == nullptr) return;
  for (int row = tile.rows.begin; row < tile.rows.end; ++row) {
    const ExceptionRecord record = exceptions.record(tile.expert, row);
    for (size_t input = 0; input < tile.inputs.size() && !record.empty(); ++input) {
      float& dot = dots[input][row - tile.rows.begin];
      dot = exceptions.added_to(dot, record, tile.inputs[input]);
    }
  }
}

void dequantize_columns(const QuantizeJob& job, int dense_expert, int row, Span columns) {
  if (columns.begin == columns.end) return;
  with_checkpoint_codec(job.format,
                        [&]<class Codec>(Codec) { dequantize_columns_as<Codec>(job, dense_expert, row, columns); });
}

Kernels portable_kernels() { return {multiply, dequantize_row}; }

}  // namespace wd::cpu
