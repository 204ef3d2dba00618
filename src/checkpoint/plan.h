// What loading a layer will read, worked out and checked from the files' headers alone.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "checkpoint/model.h"
#include "checkpoint/stored_matrix.h"

namespace wd::checkpoint {

// One array, filled by equal pieces laid end to end. The names are those of wd_buffer.
struct ArrayPlan {
  std::string name;
  Dtype dtype;
  Shape shape;
  std::vector<Piece> pieces;
};

// Points into the Checkpoint that it was made from.
struct Plan {
  std::vector<ArrayPlan> arrays;
  std::vector<Redundancy> redundancies;
  std::vector<std::string> sources;  // the checkpoint's tensors
  std::vector<std::string> notices;  // one line each, on what the user may not expect
};

struct LayerPlan : Plan {
  MoeLayer layer;  // with the formats of the tensors
};

struct MatrixPlan : Plan {
  Quantization quantization;
  int64_t rows = 0;
  int64_t columns = 0;
};

LayerPlan plan_layer(const Model& model, Checkpoint& checkpoint, int layer);

// Any Linear module of the model. Its arrays are named "matrix.weights" and so on.
MatrixPlan plan_matrix(const Model& model, Checkpoint& checkpoint, const std::string& name);

// Whether the layer's experts are listed, in files that are there.
bool has_layer(const Model& model, const Checkpoint& checkpoint, int layer);

}  // namespace wd::checkpoint
