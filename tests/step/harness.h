// What the tests of step.h share: host tensors, and a run of one call on copies of them.
#pragma once

#include <warpdecode/step.h>

#include <functional>
#include <string>
#include <vector>

#include "ops/moe/views.h"
#include "support/fixture.h"
#include "support/random.h"

namespace wd::test {

// Both CPU loops, and where there is a GPU, `gpu` and `gpu_early`. That one overlaps its launches and reads early.
std::vector<Variant> step_variants();

// Each row is followed by 16 poisoned bytes.
struct Matrix2d : Rows {
  int rows = 0;
  int columns = 0;

  Matrix2d() : Rows{} {}
  Matrix2d(Buffers& buffers, int row_count, int column_count, wd_dtype type = WD_BF16);

  const Matrix2d& fill(Random& random, float low, float high) const;
  [[nodiscard]] Table table() const;
};

template <class Struct>
Struct sized() {
  Struct value{};
  value.size = sizeof value;
  return value;
}

using Launch = std::function<wd_status(const wd_context& context, const Relocate& relocate)>;

// Runs on the variant's device with a poisoned workspace of that size, and copies `outputs` back. Throws if the call
// fails, or if any other byte changes.
void run_on(const Variant& variant, const Buffers& buffers, const std::vector<Matrix2d>& outputs,
            size_t workspace_bytes, const Launch& launch);

// The message with which the CPU refuses a call, or "accepted".
std::string refusal_of(size_t workspace_bytes, const Launch& launch);

}  // namespace wd::test
