// Where each code and scale lives.
#include "support/weights.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <tuple>
#include <utility>

#include "format/dtype.h"
#include "format/formats.h"
#include "support/text.h"

namespace wd::test {
namespace {

constexpr int kWordBytes = 4;
constexpr int kRecordBytes = 8;

// Sizes only: a grid with no rows is absent.
Projection shaped_projection(const ExpertsSpec& spec, int rows, int columns) {
  const FormatInfo& format = format_info(spec.format);
  Projection projection;
  projection.rows = rows;
  projection.columns = columns;
  projection.bits = format.bits;
  projection.block_rows = format.block_rows;
  projection.block_columns = block_columns(format, spec.group_size);
  projection.bias_dtype = spec.bias_dtype;
  projection.weights = {.rows = rows, .row_bytes = int64_t{columns} * format.bits / 8};
  const int64_t blocks = ceil_div(columns, projection.block_columns);
  if (format.span != 0) {
    const wd_dtype chosen = spec.scale_dtype == WD_DTYPE_DEFAULT ? WD_F32 : spec.scale_dtype;
    projection.scale_dtype = format.scale_dtype == WD_DTYPE_DEFAULT ? chosen : format.scale_dtype;
    projection.scales = {.rows = ceil_div(rows, format.block_rows),
                         .row_bytes = blocks * dtype_bytes(projection.scale_dtype)};
  }
  if (format.zero_points) projection.zero_points = {.rows = rows / 8, .row_bytes = blocks * kWordBytes};
  if (format.needs_global_scale || spec.global_scales) projection.global_scales = {.rows = 1, .row_bytes = kWordBytes};
  if (spec.bias_dtype != WD_DTYPE_DEFAULT) projection.bias = {.rows = rows, .row_bytes = dtype_bytes(spec.bias_dtype)};
  if (format.exceptions) projection.exceptions = {.rows = rows, .row_bytes = kRecordBytes};
  return projection;
}

struct Spacing {
  int padding = 0;
  int offset = 0;
  bool experts_inside = false;
};

Spacing spacing_of(const ExpertsSpec& spec, const Projection& projection, Grid Projection::* grid) {
  const bool experts_inside = spec.layout == Layout::kExpertsInside;
  if (grid == &Projection::weights) return {spec.padding, spec.offset, experts_inside};
  int element = kWordBytes;
  if (grid == &Projection::scales) element = dtype_bytes(projection.scale_dtype);
  if (grid == &Projection::bias) element = dtype_bytes(projection.bias_dtype);
  if (grid == &Projection::exceptions) element = kRecordBytes;
  return {spec.padding == 0 ? 0 : element, spec.offset == 0 ? 0 : element, experts_inside};
}

// The buffer ends with the last byte of the last row.
void allocate(Grid& grid, int experts, Spacing spacing, Buffers& buffers) {
  if (grid.rows == 0) return;
  const int64_t pitch = grid.row_bytes + spacing.padding;
  grid.row_stride = spacing.experts_inside ? pitch * experts : pitch;
  grid.expert_stride = spacing.experts_inside ? pitch : pitch * grid.rows + spacing.padding;
  const int64_t bytes = (experts - 1) * grid.expert_stride + (grid.rows - 1) * grid.row_stride + grid.row_bytes;
  grid.data = buffers.add(spacing.offset + bytes) + spacing.offset;
}

void allocate_fused(Grid& gate, Grid& up, const ExpertsSpec& spec, Spacing spacing, Buffers& buffers) {
  Grid both = up;
  both.rows *= 2;
  allocate(both, spec.experts, spacing, buffers);
  both.rows /= 2;
  gate = up = both;
  if (spec.layout == Layout::kInterleaved) {
    up.data += both.row_stride;
    gate.row_stride = up.row_stride = 2 * both.row_stride;
  } else {
    (spec.layout == Layout::kGateFirst ? up : gate).data += both.rows * both.row_stride;
  }
}

// Packed strides are given as 0, as most callers give them.
std::pair<int64_t, int64_t> public_strides(const Grid& grid) {
  return {grid.expert_stride == grid.rows * grid.row_stride ? 0 : grid.expert_stride,
          grid.row_stride == grid.row_bytes ? 0 : grid.row_stride};
}

void set_nibble(uint8_t* bytes, int index, uint32_t value) {
  const int shift = index % 2 * 4;
  bytes[index / 2] = static_cast<uint8_t>((bytes[index / 2] & ~(15U << shift)) | (value << shift));
}

// Bit by bit, as docs/packed.md has it. Bit 11 of the code is its sign.
void set_packed_code(uint8_t* row, int column, uint32_t code) {
  const int pair = column % 8 / 2;
  const int half = column % 2 * 16;
  for (int bit = 0; bit < 12; ++bit) {
    int word = pair;
    int place = half + (bit == 11 ? 15 : bit);
    if (pair == 3 && bit < 3) std::tie(word, place) = std::pair{2, 16 - half + 12 + bit};
    if (pair == 3 && bit >= 3) std::tie(word, place) = std::pair{(bit - 3) / 4, half + 11 + (bit - 3) % 4};
    uint8_t& byte = row[column / 32 * 48 + word * 16 + column % 32 / 8 * 4 + place / 8];
    byte = static_cast<uint8_t>((byte & ~(1U << place % 8)) | (code >> bit & 1U) << place % 8);
  }
}

void keep_rows(Grid& grid, int first, int count, int rows_per_entry) {
  if (grid.data == nullptr) return;
  grid.data += first / rows_per_entry * grid.row_stride;
  grid.rows = (first + count - 1) / rows_per_entry - first / rows_per_entry + 1;
}

void keep_columns(Grid& grid, int first, int count, int columns_per_entry, int64_t entry_bytes) {
  if (grid.data == nullptr) return;
  grid.data += first / columns_per_entry * entry_bytes;
  grid.row_bytes = ((first + count - 1) / columns_per_entry - first / columns_per_entry + 1) * entry_bytes;
}

}  // namespace

std::string describe(const ExpertsSpec& spec) {
  std::string out =
      text(wd_format_name(spec.format), " E=", spec.experts, " H=", spec.hidden, " I=", spec.intermediate);
  if (spec.group_size != 0) out += text(" group=", spec.group_size);
  if (spec.scale_dtype != WD_DTYPE_DEFAULT) out += text(" scales=", dtype_name(spec.scale_dtype));
  if (spec.global_scales) out += " global_scales";
  if (spec.bias_dtype != WD_DTYPE_DEFAULT) out += text(" bias=", dtype_name(spec.bias_dtype));
  if (spec.activation != WD_SWIGLU) out += text(" activation=", spec.activation);
  if (spec.limit != 0) out += text(" limit=", spec.limit);
  if (spec.weight_on_input) out += " weight_on_input";
  if (spec.layout != Layout::kSeparate) out += text(" layout=", static_cast<int>(spec.layout));
  if (spec.padding != 0 || spec.offset != 0) out += text(" padding=", spec.padding, " offset=", spec.offset);
  return out;
}

int Projection::scale_columns() const { return static_cast<int>(scales.row_bytes / dtype_bytes(scale_dtype)); }

void Projection::set_code(int expert, int row, int column, uint32_t code) const {
  uint8_t* bytes = weights.at(expert, row);
  if (bits == 4) {
    set_nibble(bytes, column, code);
  } else if (bits == 12) {
    set_packed_code(bytes, column, code);
  } else {
    std::memcpy(bytes + int64_t{column} * bits / 8, &code, bits / 8);
  }
}

void Projection::set_scale(int expert, int block_row, int block_column, float scale) const {
  uint8_t* address = scales.at(expert, block_row) + int64_t{block_column} * dtype_bytes(scale_dtype);
  if (scale_dtype == WD_E8M0) {
    *address = static_cast<uint8_t>(bits_of(scale) >> 23);
  } else if (scale_dtype == WD_E4M3) {
    *address = static_cast<uint8_t>((bits_of(scale) >> 20) - (120U << 3));
  } else {
    store_float(address, scale_dtype, scale);
  }
}

void Projection::set_zero_point(int expert, int row, int block_column, uint32_t zero_point) const {
  set_nibble(zero_points.at(expert, row / 8) + int64_t{kWordBytes} * block_column, row % 8, zero_point);
}

void Projection::set_global_scale(int expert, float scale) const {
  store_float(global_scales.at(expert, 0), WD_F32, scale);
}

void Projection::set_bias(int expert, int row, float value) const {
  store_float(bias.at(expert, row), bias_dtype, value);
}

void Projection::set_exceptions(int expert, int row, const std::map<int, uint16_t>& values) const {
  if (values.size() > kRowExceptions) throw std::logic_error("a row has too many exceptions");
  std::vector<uint32_t> words;
  for (const auto& [column, value] : values) {
    set_code(expert, row, column, 0);
    words.push_back(static_cast<uint32_t>(column) << 16 | value);
  }
  if (words.size() > 2) {
    const uint32_t start = (expert * rows + row) * kRowExceptions;
    std::memcpy(&exception_list[size_t{start} * kWordBytes], words.data(), words.size() * kWordBytes);
    words = {static_cast<uint32_t>(words.size()) << 16, start};
  }
  words.resize(2);
  std::memcpy(exceptions.at(expert, row), words.data(), kRecordBytes);
}

wd_projection Projection::view(const Relocate& relocate) const {
  wd_projection out{};
  out.size = sizeof out;
  out.weights = relocate(weights.data);
  std::tie(out.expert_stride, out.row_stride) = public_strides(weights);
  out.scales = relocate(scales.data);
  std::tie(out.scale_expert_stride, out.scale_row_stride) = public_strides(scales);
  out.scale_dtype = scale_dtype == WD_F32 || scale_dtype == WD_E4M3 ? WD_DTYPE_DEFAULT : scale_dtype;
  out.shard_offset = shard_offset;
  out.zero_points = relocate(zero_points.data);
  std::tie(out.zero_expert_stride, out.zero_row_stride) = public_strides(zero_points);
  out.global_scales = reinterpret_cast<const float*>(relocate(global_scales.data));
  out.global_scale_stride = global_scales.expert_stride == kWordBytes ? 0 : global_scales.expert_stride;
  out.bias = relocate(bias.data);
  std::tie(out.bias_expert_stride, out.bias_stride) = public_strides(bias);
  out.bias_dtype = bias_dtype == WD_BF16 ? WD_DTYPE_DEFAULT : bias_dtype;
  out.exceptions = relocate(exceptions.data);
  std::tie(out.exception_expert_stride, out.exception_row_stride) = public_strides(exceptions);
  out.exception_list = relocate(exception_list.data());
  out.exception_list_bytes = static_cast<int64_t>(exception_list.size());
  return out;
}

int width_for(wd_format format, int width) { return round_up(width, format_info(format).column_multiple); }

TestExperts allocate_experts(const ExpertsSpec& wanted) {
  TestExperts experts;
  ExpertsSpec& spec = experts.spec = wanted;
  spec.hidden = width_for(spec.format, spec.hidden);
  spec.intermediate = width_for(spec.format, spec.intermediate);
  const bool gated = spec.activation != WD_RELU2;
  experts.up = shaped_projection(spec, spec.intermediate, spec.hidden);
  experts.down = shaped_projection(spec, spec.hidden, spec.intermediate);
  if (gated) experts.gate = experts.up;
  for (const auto grid : kGrids) {
    const Spacing spacing = spacing_of(spec, experts.up, grid);
    if (gated && spec.layout != Layout::kSeparate && !spacing.experts_inside) {
      allocate_fused(experts.gate.*grid, experts.up.*grid, spec, spacing, experts.buffers);
    } else {
      allocate(experts.gate.*grid, spec.experts, spacing, experts.buffers);
      allocate(experts.up.*grid, spec.experts, spacing, experts.buffers);
    }
    allocate(experts.down.*grid, spec.experts, spacing, experts.buffers);
  }
  for (const auto member : kProjections) {
    Projection& projection = experts.*member;
    const size_t bytes = size_t{kWordBytes} * kRowExceptions * spec.experts * projection.exceptions.rows;
    if (bytes != 0) projection.exception_list = {experts.buffers.add(bytes), bytes};
  }
  return experts;
}

void poison_expert(const TestExperts& experts, int expert) {
  for (const auto projection : kProjections) {
    for (const auto member : kGrids) {
      const Grid& grid = experts.*projection.*member;
      for (int row = 0; row < grid.rows; ++row) std::memset(grid.at(expert, row), kPoison, grid.row_bytes);
    }
  }
}

TestExperts neuron_shard(const TestExperts& whole, int first, int count) {
  TestExperts shard = whole;
  shard.spec.intermediate = count;
  for (Projection* inward : {&shard.gate, &shard.up}) {
    if (inward->rows == 0) continue;
    inward->rows = count;
    inward->shard_offset = first;
    keep_rows(inward->weights, first, count, 1);
    keep_rows(inward->scales, first, count, inward->block_rows);
    keep_rows(inward->zero_points, first, count, 8);
    keep_rows(inward->bias, first, count, 1);
    keep_rows(inward->exceptions, first, count, 1);
  }
  Projection& down = shard.down;
  down.columns = count;
  down.shard_offset = first;
  keep_columns(down.weights, first, count, 8, down.bits);
  keep_columns(down.scales, first, count, down.block_columns, dtype_bytes(down.scale_dtype));
  keep_columns(down.zero_points, first, count, down.block_columns, kWordBytes);
  if (first != 0) down.bias = {};
  return shard;
}

TestExperts expert_shard(const TestExperts& whole, int first, int count) {
  TestExperts shard = whole;
  shard.spec.experts = count;
  for (const auto projection : kProjections) {
    for (const auto member : kGrids) {
      Grid& grid = shard.*projection.*member;
      if (grid.data != nullptr) grid.data = grid.at(first, 0);
    }
  }
  return shard;
}

void keep_exception_list(Projection& projection, Buffers& buffers) {
  const std::span<uint8_t> list = projection.exception_list;
  if (list.empty()) return;
  projection.exception_list = {buffers.add(list.size()), list.size()};
  std::ranges::copy(list, projection.exception_list.begin());
}

TestExperts compacted(const TestExperts& experts) {
  TestExperts copy = experts;
  copy.buffers = {};
  for (const auto projection : kProjections) {
    for (const auto member : kGrids) {
      const Grid& from = experts.*projection.*member;
      Grid& to = copy.*projection.*member;
      allocate(to, experts.spec.experts, {}, copy.buffers);
      for (int expert = 0; expert < experts.spec.experts; ++expert) {
        for (int row = 0; row < to.rows; ++row) std::memcpy(to.at(expert, row), from.at(expert, row), to.row_bytes);
      }
    }
    keep_exception_list(copy.*projection, copy.buffers);
  }
  return copy;
}

}  // namespace wd::test
