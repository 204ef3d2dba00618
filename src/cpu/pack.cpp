#include "cpu/pack.h"

#include "cpu/for_each_row.h"

namespace wd::cpu {

void plan_rows(const wd_context& context, const QuantizeJob& job, std::span<RowPlan> plans) {
  for_each_row(context, job, job.matrix.rows, [&](int expert, int row) {
    plans[int64_t{expert} * job.matrix.rows + row] = plan_row(job.dense.at(expert, row), job.matrix.columns);
  });
}

void pack(const wd_context& context, const QuantizeJob& job, std::span<const RowPlan> plans) {
  for_each_row(context, job, job.matrix.rows, [&](int expert, int row) {
    pack_row(job, expert, row, plans[int64_t{expert} * job.matrix.rows + row]);
  });
}

void unpack(const wd_context& context, const QuantizeJob& job) {
  for_each_row(context, job, job.matrix.rows, [&](int expert, int row) { unpack_row<SoloTeam>(job, expert, row); });
}

}  // namespace wd::cpu
