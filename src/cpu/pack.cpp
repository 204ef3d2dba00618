// The results are those of format/pack.h. Nearly every weight is zero or has a normal code, which differs from its BF16
// bits by a constant. So an octet is done as one vector, and only one with any other weight goes a weight at a time.
#include "cpu/pack.h"

#include <array>
#include <bit>

#include "cpu/bf16_vector.h"
#include "cpu/for_each_row.h"

namespace wd::cpu {
namespace {

constexpr int16_t kMagnitude = 0x7fff;
constexpr int16_t kBinade = 0x80;

bool any_of(Bf16Vector mask) {
  const auto halves = std::bit_cast<std::array<uint64_t, 2>>(mask);
  return (halves[0] | halves[1]) != 0;
}

// What a normal code lacks of its weight's bits.
int16_t offset_of(int scale) { return static_cast<int16_t>((scale - kLowestPackedScale) * kBinade); }

bool are_plain(Bf16Vector weights, int scale) {
  const Bf16Vector sizes = weights & kMagnitude;
  const Bf16Vector codes = sizes - offset_of(scale);
  return !any_of(((codes < kBinade) & (sizes != 0)) | (codes > 0x7ff));
}

RowPlan plan_row_quickly(const uint8_t* dense, int columns) {
  Bf16Vector largest{};
  for (int column = 0; column < columns; column += kOctet)
    largest = larger(largest, load_vector(dense, column) & kMagnitude);
  const int scale = std::max(largest_of(largest) / kBinade, kLowestPackedScale);
  if (scale > kHighestPackedScale) return best_plan(dense, columns);
  RowPlan plan{0, 0, static_cast<uint8_t>(scale)};
  for (int column = 0; column < columns; column += kOctet) {
    if (are_plain(load_vector(dense, column), scale)) continue;
    for_each_weight(octet_address<16>(dense, column), kOctet,
                    [&](uint32_t bits) { plan.exceptions += ScaleRange::of(bits).holds(scale) ? 0 : 1; });
  }
  return plan.listed() == 0 ? plan : best_plan(dense, columns);
}

void pack_row_quickly(const QuantizeJob& job, int expert, int row, RowPlan plan) {
  const Matrix& matrix = job.matrix;
  const Exceptions& exceptions = matrix.exceptions;
  const uint8_t* dense = job.dense.at(expert, row);
  const uint8_t* packed = matrix.weights.at(expert, row);
  std::array<uint32_t, ExceptionRecord::kEntries> own_entries{};
  uint32_t* entries =
      plan.listed() == 0 ? own_entries.data() : const_cast<uint32_t*>(exceptions.list) + plan.list_start;
  int found = 0;
  for (int column = 0, columns = matrix.columns; column < columns; column += kOctet) {
    const Bf16Vector weights = load_vector(dense, column);
    if (are_plain(weights, plan.scale)) {
      const Bf16Vector codes = weights - (((weights & kMagnitude) != 0) & offset_of(plan.scale));
      store_packed_octet(packed, column, std::bit_cast<Octet<16>>(codes));
      continue;
    }
    Octet<16> codes{};
    for (int i = 0; i < kOctet; ++i) {
      const auto bits = static_cast<uint16_t>(weights[i]);
      if (ScaleRange::of(bits).holds(plan.scale)) {
        codes.set(i, packed_code(bits, plan.scale));
      } else if (found < plan.exceptions) {  // always, unless the source has changed since the plan
        entries[found++] = exception_entry(static_cast<int>(exceptions.first_column) + column + i, bits);
      }
    }
    store_packed_octet(packed, column, codes);
  }
  *reinterpret_cast<ExceptionRecord*>(const_cast<uint8_t*>(exceptions.records.at(expert, row))) =
      plan.listed() == 0 ? ExceptionRecord{own_entries[0], own_entries[1]}
                         : ExceptionRecord::of_list(plan.list_start, plan.listed());
  store_bits(matrix.scale_row(expert, row), WD_E8M0, plan.scale);
  if (row == 0 && matrix.global_scales.data != nullptr)
    store_bits(matrix.global_scales.at(expert, 0), WD_F32, bits_of(1));
}

void unpack_row_quickly(const QuantizeJob& job, int dense_expert, int row) {
  const Matrix& matrix = job.matrix;
  const int expert = job.first_expert + dense_expert;
  const int scale = *matrix.scale_row(expert, row);
  if (matrix.global_scale(expert) != 1 || scale < kLowestPackedScale || scale > kHighestPackedScale) {
    unpack_row<SoloTeam>(job, dense_expert, row);
    return;
  }
  const uint8_t* packed = matrix.weights.at(expert, row);
  const uint8_t* dense = job.dense.at(dense_expert, row);
  for (int column = 0, columns = matrix.columns; column < columns; column += kOctet) {
    using Pairs = uint32_t __attribute__((vector_size(16)));
    uint32_t words[Packed12Element::kWords];
    Packed12Element::load(words, packed, column);
    const auto pair = [&](int index) { return Packed12Element::pair(words, index); };
    const auto codes = std::bit_cast<Bf16Vector>(Pairs{pair(0), pair(1), pair(2), pair(3)});
    const Bf16Vector sizes = codes & kMagnitude;
    if (any_of((sizes < kBinade) & (sizes != 0))) {
      store_dense(dense, column, unpacked_octet(packed, column, scale));
    } else {
      store_dense(dense, column, std::bit_cast<Octet<16>>(codes + ((sizes != 0) & offset_of(scale))));
    }
  }
  matrix.exceptions.for_each(matrix.exceptions.record(expert, row), [&](int column, uint16_t bits) {
    store_bits(dense + int64_t{2} * column, WD_BF16, bits);
  });
}

}  // namespace

void plan_rows(const wd_context& context, const QuantizeJob& job, std::span<RowPlan> plans) {
  for_each_row(context, job, job.matrix.rows, [&](int expert, int row) {
    plans[int64_t{expert} * job.matrix.rows + row] = plan_row_quickly(job.dense.at(expert, row), job.matrix.columns);
  });
}

void pack(const wd_context& context, const QuantizeJob& job, std::span<const RowPlan> plans) {
  for_each_row(context, job, job.matrix.rows, [&](int expert, int row) {
    pack_row_quickly(job, expert, row, plans[int64_t{expert} * job.matrix.rows + row]);
  });
}

void unpack(const wd_context& context, const QuantizeJob& job) {
  for_each_row(context, job, job.matrix.rows, [&](int expert, int row) { unpack_row_quickly(job, expert, row); });
}

}  // namespace wd::cpu
