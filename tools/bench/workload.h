#pragma once

#include <warpdecode/warpdecode.h>

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "bench/layer_pool.h"
#include "bench/tokens.h"

namespace wd::bench {

// The tensors of a run of calls, on the device. Each call has its own tokens and output, and takes the next layer.
class Workload {
 public:
  Workload(const LayerPool& pool, const TokenSource& source, int calls, int tokens);

  [[nodiscard]] int calls() const { return static_cast<int>(calls_); }

  // Adds the stream and the workspace to `context`. Throws a Refusal if the library does not take the call.
  void run(const wd_context& context, int call) const;

  [[nodiscard]] wd_plan plan(const wd_context& context) const;

  // The same call, supplied with the routing that the router chose in the last run.
  void run_without_router(const wd_context& context, int call) const;

  // Sets every output to NaN, so that one that is never written shows.
  void poison_outputs() const;
  [[nodiscard]] std::vector<uint16_t> outputs() const;  // BF16 [calls, tokens, H]

  // The row of outputs() that holds a call's token 0. It moves through the batch from call to call.
  [[nodiscard]] size_t row_of_first_token(int call) const;

  // A mean over the calls. Where there is a router, of what it chose in the last run.
  [[nodiscard]] double distinct_experts() const;

 private:
  [[nodiscard]] size_t rows() const { return calls_ * tokens_; }
  [[nodiscard]] size_t output_bytes() const { return rows() * hidden_ * sizeof(uint16_t); }
  void forward(wd_context context, const wd_block& block, int call) const;
  void upload(const TokenSource& source);

  const LayerPool* pool_;
  size_t calls_, tokens_, hidden_, top_k_;
  size_t workspace_bytes_ = 0;
  measure::Memory x_, y_, ids_, weights_, workspace_;
};

}  // namespace wd::bench
