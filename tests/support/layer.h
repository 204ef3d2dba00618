// A block and a batch in host memory, and the public structs that describe them.
#pragma once

#include <warpdecode/warpdecode.h>

#include <array>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "ops/moe/views.h"
#include "support/weights.h"

namespace wd::test {

struct RouterSpec {
  int experts = 8;
  int hidden = 0;  // 0: no weights, so the batch brings logits
  wd_dtype dtype = WD_BF16;
  wd_dtype logit_dtype = WD_DTYPE_DEFAULT;
  bool logit_bias = false;
  bool selection_bias = false;
  wd_scoring scoring = WD_SCORE_SOFTMAX;
  bool renormalize = false;
  float scale = 0;
  int groups = 0;
  int kept_groups = 0;
  wd_group_score group_score = WD_GROUP_MAX;
  float jitter = 0;
  int padding = 0;  // elements after each row of weights, and before the first
};

struct Layer {
  std::optional<TestExperts> experts, shared;
  std::optional<RouterSpec> router;
  Rows router_weights{};
  float* logit_bias = nullptr;
  float* selection_bias = nullptr;
  Rows shared_gate{};
  std::span<int32_t> expert_map;
  Buffers buffers;  // of everything above

  Layer() = default;
  explicit Layer(const TestExperts& routed);
  explicit Layer(const ExpertsSpec& spec) : Layer(random_experts(spec)) {}
  explicit Layer(const RouterSpec& spec) { add_router(spec); }

  void add_router(const RouterSpec& spec);
  void add_shared(const TestExperts& expert);
  void add_shared_gate(wd_dtype dtype);
  void add_expert_map(const std::vector<int32_t>& map);

  [[nodiscard]] int hidden() const;
  [[nodiscard]] int id_count() const;
};

struct TokensSpec {
  int count = 4;
  int top_k = 2;
  wd_dtype x_dtype = WD_BF16;
  wd_dtype y_dtype = WD_BF16;
  wd_dtype ids_dtype = WD_I32;
  wd_dtype weights_dtype = WD_F32;
  wd_dtype logits_dtype = WD_F32;
  int padding = 0;  // poisoned elements after each row of every tensor
  int offset = 0;   // and before the first
  uint64_t seed = 1;
};

struct Tokens {
  TokensSpec spec;
  int hidden = 0;
  int logit_count = 0;
  Rows x{}, logits{}, ids{}, weights{}, y{};
  Buffers buffers;

  void set_ids(int token, const std::vector<int64_t>& values) const;
  [[nodiscard]] std::vector<int64_t> ids_of(int token) const;
  [[nodiscard]] wd_batch view(const Relocate& relocate) const;
};

void fill_row(const Rows& rows, int index, int columns, float value);
std::vector<double> row_of(const Rows& rows, int index, int columns);

// x holds BF16 values of unit size in any dtype, and logits are distinct multiples of 1/64. Without a router, each
// token gets distinct ids where there are enough. Outputs are poison.
Tokens random_tokens(const Layer& layer, const TokensSpec& spec);

// A new batch with these tokens' inputs, and poison in y.
Tokens pick(const Tokens& tokens, const std::vector<int>& indices);
Tokens clone(const Tokens& tokens);

// Router, routed experts and a gated shared expert, so a call runs every kind of step.
Layer whole_block(const ExpertsSpec& routed, wd_format shared_format);

std::string describe(const Layer& layer, const Tokens& tokens);

// The public structs of a layer. They point at each other, so they stay where they are made.
struct LayerView {
  wd_block block{};
  wd_router router{};
  wd_experts experts{}, shared{};
  std::array<wd_projection, 3> projections{}, shared_projections{};  // gate, up, down

  LayerView(const Layer& layer, const Relocate& relocate);
  LayerView(const LayerView&) = delete;
  LayerView& operator=(const LayerView&) = delete;
};

}  // namespace wd::test
