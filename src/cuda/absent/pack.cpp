#include "cuda/weights/pack.h"

#include "cuda/absent/refuse.h"

namespace wd::cuda {

void plan_rows(const wd_context& /*context*/, const QuantizeJob& /*job*/, std::span<RowPlan> /*plans*/) { refuse(); }
void pack(const wd_context& /*context*/, const QuantizeJob& /*job*/, std::span<const RowPlan> /*plans*/) { refuse(); }
void unpack(const wd_context& /*context*/, const QuantizeJob& /*job*/) { refuse(); }

}  // namespace wd::cuda
