// From the public structs to checked views. Each function throws an Error that names the field at fault.
#pragma once

#include <warpdecode/warpdecode.h>

#include <cstdint>

#include "format/formats.h"
#include "ops/moe/block.h"

namespace wd {

// The axis that counts neurons, and so the one that shards cut: rows of gate and up, columns of down.
enum class NeuronAxis : uint8_t { kRows, kColumns };

struct MatrixShape {
  const FormatInfo& format;
  int32_t group_size;
  int rows;
  int columns;
  NeuronAxis neuron_axis;
};

wd_dtype checked_scale_dtype(const FormatInfo& format, int32_t dtype, const char* owner);
// `columns` may be a shard that starts at `first_column`.
void check_columns(const FormatInfo& format, int columns, int first_column, const char* owner);
Matrix checked_matrix(const wd_projection* projection, const MatrixShape& shape, const char* name);

// Reads sizes and rules, but no tensors: enough for workspace_bytes().
Block checked_block_shape(const wd_block* block);
Block checked_block(const wd_block* block);

void check_batch_shape(int64_t tokens, int32_t top_k);
Batch checked_batch(const wd_batch* pointer, const Block& block);

}  // namespace wd
