#include "cpu/pack.h"

#include <warpdecode/quantize.h>

#include <algorithm>
#include <span>
#include <vector>

#include "api/context.h"
#include "api/matrices.h"
#include "api/status.h"
#include "base/error.h"
#include "cuda/weights/pack.h"
#include "format/formats.h"

namespace wd {
namespace {

static_assert(WD_PACKED_STEP == Packed12Element::kStep && WD_MAX_PACKED_COLUMNS == kWidestPackedRow);

constexpr int64_t kEntryBytes = sizeof(uint32_t);

// Packing gains time only while exceptions are far rarer than it takes to gain memory; docs/packed.md has the times.
// One expert may have more than the mean allows: each dead neuron gives every row of its down matrix one.
constexpr int64_t kFewestWeightsAnException = 2048;
constexpr int64_t kFewestInOneMatrix = 256;

wd_matrices checked_packed_matrices(const wd_matrices* pointer) {
  const wd_matrices matrices = checked_matrices(pointer);
  require(matrices.format == WD_FORMAT_BF16_PACKED, "matrices.format is {}; only {} is packed",
          format_info(matrices.format).name, Bf16Packed::kName);
  return matrices;
}

std::vector<RowPlan> plans_of(const wd_context& context, const QuantizeJob& job) {
  std::vector<RowPlan> plans(int64_t{job.experts} * job.matrix.rows);
  (context.device == WD_DEVICE_CUDA ? cuda::plan_rows : cpu::plan_rows)(context, job, plans);
  return plans;
}

// Gives each row its place in the list, and returns the list's length.
int64_t place_in_list(std::span<RowPlan> plans) {
  int64_t length = 0;
  for (RowPlan& plan : plans) {
    plan.list_start = static_cast<uint32_t>(length);
    length += plan.listed();
  }
  return length;
}

wd_packing summary_of(const wd_matrices& matrices, std::span<const RowPlan> plans) {
  const wd_layout layout = layout_of(matrices, WD_DTYPE_DEFAULT);
  const int64_t fixed_bytes = layout.weight_bytes + layout.scale_bytes + layout.exception_bytes;
  const int64_t weights = int64_t{matrices.rows} * matrices.columns;
  wd_packing packing{};
  packing.gains = 1;
  for (int64_t expert = 0; expert < matrices.num_experts; ++expert) {
    int64_t exceptions = 0;
    int64_t list_bytes = 0;
    for (const RowPlan& plan : plans.subspan(expert * matrices.rows, matrices.rows)) {
      exceptions += plan.exceptions;
      list_bytes += plan.listed() * kEntryBytes;
      packing.most_row_exceptions = std::max<int32_t>(packing.most_row_exceptions, plan.exceptions);
    }
    const bool smaller = fixed_bytes / matrices.num_experts + list_bytes < weights * dtype_bytes(WD_BF16);
    if (!smaller || exceptions * kFewestInOneMatrix > weights) packing.gains = 0;
    packing.exceptions += exceptions;
    packing.exception_list_bytes += list_bytes;
  }
  if (packing.exceptions * kFewestWeightsAnException > weights * matrices.num_experts) packing.gains = 0;
  packing.packed_bytes = fixed_bytes + packing.exception_list_bytes;
  return packing;
}

}  // namespace
}  // namespace wd

wd_status wd_measure_packing(const wd_context* context, const wd_matrices* matrices, const wd_dense* source,
                             wd_packing* packing) {
  return wd::guarded([&] {
    const wd_context where = wd::checked_context(context);
    const wd_matrices shape = wd::checked_packed_matrices(matrices);
    wd::read_sized(packing, "packing");  // refused before the work, not after
    wd::QuantizeJob job{};
    job.experts = shape.num_experts;
    job.matrix.rows = shape.rows;
    job.matrix.columns = shape.columns;
    job.dense = wd::checked_dense(source, shape, "source");
    wd::write_sized(packing, wd::summary_of(shape, wd::plans_of(where, job)), "packing");
  });
}

wd_status wd_pack(const wd_context* context, const wd_matrices* matrices, const wd_dense* source,
                  const wd_projection* target) {
  return wd::guarded([&] {
    const wd_context where = wd::checked_context(context);
    const wd_matrices shape = wd::checked_packed_matrices(matrices);
    wd::QuantizeJob job = wd::job_for(shape, target, "target");
    job.dense = wd::checked_dense(source, shape, "source");
    std::vector<wd::RowPlan> plans = wd::plans_of(where, job);
    const int64_t length = wd::place_in_list(plans);
    wd::require(length <= job.matrix.exceptions.list_size,
                "target.exception_list_bytes is {}, but these weights need {}",
                job.matrix.exceptions.list_size * wd::kEntryBytes, length * wd::kEntryBytes);
    (where.device == WD_DEVICE_CUDA ? wd::cuda::pack : wd::cpu::pack)(where, job, plans);
  });
}
