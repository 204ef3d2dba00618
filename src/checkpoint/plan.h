// What loading a layer will read, worked out and checked before any weight is.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "checkpoint/model.h"
#include "checkpoint/stored_matrix.h"

namespace wd::checkpoint {

// One array, filled by equal pieces laid end to end, or by widened matrices, or with neither by zeros. The names are
// those of wd_buffer.
struct ArrayPlan {
  std::string name;
  Dtype dtype;
  Shape shape;
  std::vector<Piece> pieces;
  std::vector<StoredMatrix> widened;

  [[nodiscard]] int64_t bytes() const { return count_of(shape) * bytes_of(dtype); }
};

// Points into the Checkpoint that it was made from.
struct Plan {
  std::vector<ArrayPlan> arrays;
  std::vector<std::string> sources;  // the checkpoint's tensors
  std::vector<std::string> notices;  // one line each, on what the user may not expect
};

struct LayerPlan : Plan {
  MoeLayer layer;  // with the sizes and formats of the tensors
};

LayerPlan plan_layer(const Model& model, Checkpoint& checkpoint, int layer);

// Any Linear module of the model. Its one array is "weights", in BF16.
Plan plan_matrix(const Model& model, Checkpoint& checkpoint, const std::string& name);

// The arrays of `matrix` as it is stored, named "stored.weights" and so on. None if no kernel takes it so.
Plan plan_as_stored(const StoredMatrix& matrix);

// Whether the layer's experts are listed, in files that are there.
bool has_layer(const Model& model, Checkpoint& checkpoint, int layer);

std::string bytes_text(int64_t bytes);  // "4.1 MB"

}  // namespace wd::checkpoint
