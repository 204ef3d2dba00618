// Experts made of seeded random codes and scales. They are addressed here without the library's own views, so that a
// mistake in those shows.
#pragma once

#include <warpdecode/warpdecode.h>

#include <cstdint>
#include <map>
#include <span>
#include <string>

#include "support/buffers.h"

namespace wd::test {

enum class Layout : uint8_t {
  kSeparate,
  kGateFirst,      // [E,2I,H]
  kUpFirst,        // [E,2I,H]
  kInterleaved,    // [E,I,2,H]
  kExpertsInside,  // [I,E,H]
};

struct ExpertsSpec {
  wd_format format = WD_FORMAT_BF16;
  int experts = 8;
  int hidden = 256;
  int intermediate = 128;
  int group_size = 0;
  wd_dtype scale_dtype = WD_DTYPE_DEFAULT;
  bool global_scales = false;              // also in formats that do not need them
  wd_dtype bias_dtype = WD_DTYPE_DEFAULT;  // the default is no biases
  wd_activation activation = WD_SWIGLU;
  float alpha = 0;
  float beta = 0;
  float limit = 0;
  bool weight_on_input = false;
  Layout layout = Layout::kSeparate;
  int padding = 0;  // poisoned bytes after each row of weights; if any, other tensors get one element
  int offset = 0;   // likewise, before the first row
  uint64_t seed = 1;
};

std::string describe(const ExpertsSpec& spec);

// Some rows of bytes for each expert.
struct Grid {
  uint8_t* data = nullptr;
  int rows = 0;
  int64_t row_bytes = 0;
  int64_t row_stride = 0;
  int64_t expert_stride = 0;

  [[nodiscard]] uint8_t* at(int expert, int row) const { return data + expert * expert_stride + row * row_stride; }
};

constexpr int kRowExceptions = 9;

struct Projection {
  int rows = 0;
  int columns = 0;
  int bits = 0;
  int block_rows = 0;
  int block_columns = 0;
  int shard_offset = 0;
  wd_dtype scale_dtype = WD_DTYPE_DEFAULT;
  wd_dtype bias_dtype = WD_DTYPE_DEFAULT;
  Grid weights, scales, zero_points, global_scales, bias, exceptions;
  std::span<uint8_t> exception_list;

  [[nodiscard]] int scale_columns() const;
  void set_code(int expert, int row, int column, uint32_t code) const;
  void set_scale(int expert, int block_row, int block_column, float scale) const;  // rounded down to E8M0 or E4M3
  void set_zero_point(int expert, int row, int block_column, uint32_t zero_point) const;
  void set_global_scale(int expert, float scale) const;
  void set_bias(int expert, int row, float value) const;
  // Packed BF16: replaces a row's exceptions, BF16 bits by column. Each row has kRowExceptions places in the list.
  void set_exceptions(int expert, int row, const std::map<int, uint16_t>& values) const;
  [[nodiscard]] wd_projection view(const Relocate& relocate) const;
};

constexpr Grid Projection::* kGrids[] = {&Projection::weights,       &Projection::scales, &Projection::zero_points,
                                         &Projection::global_scales, &Projection::bias,   &Projection::exceptions};

struct TestExperts {
  ExpertsSpec spec;
  Projection gate, up, down;
  Buffers buffers;
};

constexpr Projection TestExperts::* kProjections[] = {&TestExperts::gate, &TestExperts::up, &TestExperts::down};

// The next width from `width` that the format takes.
int width_for(wd_format format, int width);

// Every byte is poison. H and I go through width_for(), so that a test of tails serves every format.
TestExperts allocate_experts(const ExpertsSpec& wanted);

// Scaled so that inputs of unit size give gate and up results of unit size. Every scale differs.
TestExperts random_experts(const ExpertsSpec& spec);

// Every weight and bias is 0, every scale 1 and every zero point 8.
TestExperts zero_experts(const ExpertsSpec& spec);

// The code that stands for a value when its scale is 1 and its zero point 8. Throws if there is none.
uint32_t code_of(wd_format format, float value);

void poison_expert(const TestExperts& experts, int expert);

// Views of the same memory. Of the shards of I, the first keeps the down bias.
TestExperts neuron_shard(const TestExperts& whole, int first, int count);
TestExperts expert_shard(const TestExperts& whole, int first, int count);

// Moves the list to a copy in `buffers`.
void keep_exception_list(Projection& projection, Buffers& buffers);

// A densely packed copy, as one rank of a server would hold its shard.
TestExperts compacted(const TestExperts& experts);

}  // namespace wd::test
