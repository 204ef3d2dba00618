// The CPU's fast loops against the plain definitions in src/format and src/ops.
#include <gtest/gtest.h>

#include <cmath>
#include <random>

#include "api/matrices.h"
#include "cpu/elementwise.h"
#include "cpu/pack.h"
#include "cpu/weights.h"

namespace wd::cpu_test {
namespace {

// Each row draws its exponents from a run of its own. Some mantissas are cut short, which makes ties and zeros.
Bf16s wild_rows(int rows, int columns) {
  std::mt19937 random(1);
  Bf16s weights;
  for (int row = 0; row < rows; ++row) {
    const uint32_t lowest = row % 8 == 0 ? 0 : random() % 256;
    const uint32_t span = 1 + random() % 24;
    for (int column = 0; column < columns; ++column) {
      const uint32_t mantissa = random() % 128 << random() % 8 & 0x7fU;
      const uint32_t size = random() % 50 == 0 ? 0 : (lowest + random() % span) % 256 << 7 | mantissa;
      weights.push_back(random() % 2 << 15 | size);
    }
  }
  return weights;
}

template <class Codec>
void quantize_plainly(const QuantizeJob& job, int expert) {
  if (job.matrix.global_scales.data != nullptr) quantize_global_scale<Codec, SoloTeam>(job, expert);
  if constexpr (Codec::kScaled) {
    const ScaleTasks<Codec> tasks(job.matrix);
    for (int task = 0; task < tasks.rows() * tasks.block_columns; ++task) {
      quantize_scales<Codec, SoloTeam>(job, expert, task / tasks.block_columns, task % tasks.block_columns);
    }
  }
  for (int row = 0; row < job.matrix.rows; ++row) {
    for (int column = 0; column < job.matrix.columns; column += kOctet) quantize_octet<Codec>(job, expert, row, column);
  }
}

using FastQuantize = EachFormat;

TEST_P(FastQuantize, GivesTheBytesOfThePlainLoops) {
  constexpr int kExperts = 12;
  constexpr int kRows = 3;
  constexpr int kColumns = 296;
  for (const Bf16s& source : {wild_rows(kExperts * kRows, kColumns), random_bf16(kExperts * kRows * kColumns, 1)}) {
    for (const WeightsOptions& options : variations(GetParam())) {
      Weights plain(GetParam(), kExperts, kRows, kColumns, options);
      const Weights fast = Weights(plain).quantize(source);
      const wd_projection target = plain.projection();
      const wd_dense dense = dense_view(source);
      QuantizeJob job = job_for(plain.shape, &target, "target");
      job.dense = checked_dense(&dense, plain.shape, "source");
      with_checkpoint_codec(GetParam(), [&]<class Codec>(Codec) {
        for (int expert = 0; expert < kExperts; ++expert) quantize_plainly<Codec>(job, expert);
      });
      EXPECT_EQ(fast.codes, plain.codes);
      EXPECT_EQ(fast.scales, plain.scales);
      EXPECT_EQ(fast.zero_points, plain.zero_points);
      for (size_t i = 0; i < fast.global_scales.size(); ++i) {
        EXPECT_EQ(bits_of(fast.global_scales[i]), bits_of(plain.global_scales[i]));
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Cpu, FastQuantize, testing::ValuesIn(format_ids()), format_test_name);

constexpr int kPackedRows = 400;
constexpr int kPackedColumns = 96;

template <class T>
Plane plane_of(const std::vector<T>& values) {
  return {reinterpret_cast<const uint8_t*>(values.data()), 0,
          static_cast<int64_t>(values.size() * sizeof(T) / kPackedRows)};
}

struct PackedRows {
  Bytes codes = Bytes(kPackedRows * kPackedColumns * 12 / 8);
  Bytes scales = Bytes(kPackedRows);
  std::vector<uint64_t> records = std::vector<uint64_t>(kPackedRows);
  std::vector<uint32_t> list = std::vector<uint32_t>(kPackedRows * kPackedColumns);

  bool operator==(const PackedRows&) const = default;

  [[nodiscard]] QuantizeJob job(const Bf16s& source) {
    QuantizeJob job{};
    job.experts = 1;
    job.dense = plane_of(source);
    job.matrix.rows = kPackedRows;
    job.matrix.columns = kPackedColumns;
    job.matrix.weights = plane_of(codes);
    job.matrix.scales = plane_of(scales);
    job.matrix.exceptions = {plane_of(records), list.data(), static_cast<uint32_t>(list.size()), 32, kPackedColumns};
    return job;
  }
};

TEST(FastPack, GivesTheBytesOfThePlainLoops) {
  const Bf16s source = wild_rows(kPackedRows, kPackedColumns);
  PackedRows fast;
  PackedRows plain;
  std::vector<RowPlan> plans(kPackedRows);
  cpu::plan_rows(cpu_context(), fast.job(source), plans);
  for (int row = 0; row < kPackedRows; ++row) {
    RowPlan plan = plan_row(plane_of(source).at(0, row), kPackedColumns);
    plans[row].list_start = plan.list_start = row * kPackedColumns;
    pack_row(plain.job(source), 0, row, plan);
  }
  cpu::pack(cpu_context(), fast.job(source), plans);
  EXPECT_TRUE(fast == plain);
}

TEST(FastActivation, IsCloseToFloat64ForEveryBf16Gate) {
  std::vector<float> gates(1 << 16);
  for (size_t i = 0; i < gates.size(); ++i) gates[i] = bf16_to_float(i);
  for (const wd_activation kind : {WD_SWIGLU, WD_GEGLU_TANH}) {
    const Activation activation{kind, 1, 0, INFINITY, INFINITY};
    std::vector<float> results(gates.size(), 1);
    cpu::activate(activation, gates.data(), results);
    for (size_t i = 0; i < gates.size(); ++i) {
      const double want = activation(double{gates[i]}, 1.0);
      // GELU's argument is itself rounded, by up to 1e-5. Under 1e-35 the sigmoid is no normal float.
      const double allowed = std::abs(want) * (kind == WD_SWIGLU ? 5e-7 : 3e-5) + 1e-35;
      const bool close =
          std::isnan(want) ? std::isnan(results[i]) : results[i] == want || std::abs(results[i] - want) <= allowed;
      if (!close) FAIL() << "activation " << kind << " of " << gates[i] << " is " << results[i] << ", not " << want;
    }
  }
}

}  // namespace
}  // namespace wd::cpu_test
