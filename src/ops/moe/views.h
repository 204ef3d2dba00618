// What the back ends are given: checked, with defaults filled in, and plain enough to pass to a kernel.
#pragma once

#include <warpdecode/warpdecode.h>

#include <cstdint>

#include "format/dtype.h"
#include "format/matrix.h"
#include "ops/moe/activation.h"

namespace wd {

// A two-dimensional tensor with dense rows. `stride` is in bytes.
struct Rows {
  uint8_t* data;
  int64_t stride;
  wd_dtype dtype;

  template <class T>
  [[nodiscard]] WD_HOST_DEVICE T* row(int64_t index) const {
    return reinterpret_cast<T*>(data + index * stride);
  }
  [[nodiscard]] WD_HOST_DEVICE uint8_t* at(int64_t index, int64_t column) const {
    return data + index * stride + column * dtype_bytes(dtype);
  }
  [[nodiscard]] WD_HOST_DEVICE float load(int64_t index, int column) const {
    return load_real(at(index, column), dtype);
  }
  WD_HOST_DEVICE void store(int64_t index, int column, float value) const {
    store_float(at(index, column), dtype, value);
  }
  [[nodiscard]] WD_HOST_DEVICE int64_t load_id(int64_t index, int column) const {
    return dtype == WD_I64 ? row<int64_t>(index)[column] : row<int32_t>(index)[column];
  }
  WD_HOST_DEVICE void store_id(int64_t index, int column, int id) const {
    if (dtype == WD_I64) {
      row<int64_t>(index)[column] = id;
    } else {
      row<int32_t>(index)[column] = id;
    }
  }
  [[nodiscard]] Rows from(int64_t index) const { return {data == nullptr ? data : row<uint8_t>(index), stride, dtype}; }
};

struct Experts {
  int count;
  int hidden;
  int intermediate;
  wd_format format;
  Activation activation;
  bool weight_on_input;
  Matrix gate;
  Matrix up;
  Matrix down;
  const int32_t* expert_map;
  int64_t expert_map_size;
};

struct Router {
  int experts;
  int hidden;
  Rows weights;
  wd_dtype logit_dtype;
  const float* logit_bias;
  const float* selection_bias;
  wd_scoring scoring;
  bool renormalize;
  float scale;
  int groups;  // 1 for none
  int kept_groups;
  wd_group_score group_score;
  float jitter;
};

// The experts' work on one chunk of tokens. A pair is one (token, slot), numbered token * top_k + slot.
struct ExpertsStep {
  Experts experts;
  int tokens;
  int top_k;
  Rows x;                // BF16, with rows aligned to 16 bytes
  Rows ids;              // null: every token goes to expert 0
  Rows routing_weights;  // null: every weight is 1
  Rows neurons;          // BF16 [pairs, I], with rows aligned to 16 bytes: scratch that the back end fills in
  Rows addend;           // optional F32 [T,H], added to y
  Rows y;

  [[nodiscard]] WD_HOST_DEVICE int pairs() const { return tokens * top_k; }

  // The local expert, or -1 for a slot to skip.
  [[nodiscard]] WD_HOST_DEVICE int expert_of(int token, int slot) const {
    if (ids.data == nullptr) return 0;
    int64_t id = ids.load_id(token, slot);
    if (experts.expert_map != nullptr) id = id >= 0 && id < experts.expert_map_size ? experts.expert_map[id] : -1;
    return id >= 0 && id < experts.count ? static_cast<int>(id) : -1;
  }
  [[nodiscard]] WD_HOST_DEVICE float weight_of(int token, int slot) const {
    return routing_weights.data == nullptr ? 1.0F : routing_weights.load(token, slot);
  }
  [[nodiscard]] WD_HOST_DEVICE float input_weight(int token, int slot) const {
    return experts.weight_on_input ? weight_of(token, slot) : 1.0F;
  }
  [[nodiscard]] WD_HOST_DEVICE float output_weight(int token, int slot) const {
    return experts.weight_on_input ? 1.0F : weight_of(token, slot);
  }

  // Turns a pair's two dot products, which lack the global scales, into its activation.
  WD_HOST_DEVICE void store_neuron(int token, int slot, int expert, int neuron, float gate_dot, float up_dot) const {
    const float weight = input_weight(token, slot);
    const float gate = experts.gate.finish(expert, neuron, gate_dot, weight);
    const float up = experts.up.finish(expert, neuron, up_dot, weight);
    neurons.row<uint16_t>(int64_t{token} * top_k + slot)[neuron] = float_to_bf16(experts.activation(gate, up));
  }
  WD_HOST_DEVICE void store_output(int token, int column, float sum) const {
    y.store(token, column, addend.data == nullptr ? sum : sum + addend.row<float>(token)[column]);
  }
};

// out[t,n] = x[t] . weights[n] + bias[n], rounded to `rounding`: the router's logits, or the shared expert's gate.
struct LinearStep {
  int tokens;
  int outputs;
  int hidden;
  Rows x;  // BF16, F16 or F32, aligned only to its type; so are the weights
  Rows weights;
  const float* bias;
  wd_dtype rounding;
  bool apply_sigmoid;
  Rows out;  // F32

  WD_HOST_DEVICE void store(int token, int output, float dot) const {
    const float value = round_to(bias == nullptr ? dot : dot + bias[output], rounding);
    out.row<float>(token)[output] = apply_sigmoid ? sigmoid(value) : value;
  }
};

struct SelectStep {
  Router router;
  int tokens;
  int top_k;
  Rows logits;
  Rows ids;
  Rows routing_weights;
};

// Copies [tokens, columns] from one floating-point type and alignment to another.
struct ConvertStep {
  int tokens;
  int columns;
  Rows from;
  Rows to;
};

}  // namespace wd
