// Calls the C ABI on one variant, with tensors copied to its device.
#pragma once

#include <warpdecode/warpdecode.h>

#include <string>

#include "support/layer.h"
#include "support/memory.h"
#include "support/variants.h"

namespace wd::test {

// A layer on a variant's device.
struct Runner {
  Variant variant;
  Layer layer;
  Fence fence;
  Mirror weights;
  LayerView view;

  Runner(const Variant& on, Layer given, Fence kind = Fence::kBands);

  // One call, with a poisoned workspace of exactly the size asked for. Leaves the outputs in `tokens`.
  void run(const Tokens& tokens) const;

  [[nodiscard]] size_t workspace_bytes(int64_t tokens, int top_k) const;
  [[nodiscard]] bool weights_unchanged() const;
};

// One batch on the device, for tests that change the arguments or the order of events.
struct Call {
  const Runner& runner;
  Tokens tokens;
  Mirror tensors;
  Region workspace;
  wd_context context;
  wd_batch batch;

  Call(const Runner& on, Tokens given);

  [[nodiscard]] wd_plan plan() const;

  // By the narrowest entry point that takes the layer. launch() also throws if the plan is not the variant's.
  [[nodiscard]] wd_status try_launch() const;
  void launch() const;
  void wait() const;

  // Waits, and copies the outputs to `tokens`. Throws if any other byte changed.
  void finish() const;

  // Puts the inputs of another batch of the same shape at the same addresses, and poisons the outputs.
  void reload(const Tokens& other) const;

  [[nodiscard]] std::string description() const;
};

}  // namespace wd::test
