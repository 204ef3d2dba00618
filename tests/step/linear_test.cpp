#include <gmock/gmock.h>

#include <array>
#include <cmath>
#include <cstring>

#include "ops/linear/reference.h"
#include "ops/linear/validate.h"
#include "step/harness.h"

namespace wd::test {
namespace {

using testing::HasSubstr;

struct LinearSpec {
  ExpertsSpec weights{};  // its hidden size is K
  std::vector<int> rows{24};
  int tokens = 3;
  bool prologue = true;  // a scale, an addend and a gain, and both of their outputs
  bool activated = false;
  bool residual = false;
  wd_dtype y_dtype = WD_BF16;
};

struct Arguments {
  std::array<wd_projection, 3> matrices{};
  wd_linear linear = sized<wd_linear>();
  wd_input input = sized<wd_input>();
  wd_output output = sized<wd_output>();

  void point_at_matrices(size_t count) {
    linear.first = matrices.data();
    linear.second = count > 1 ? &matrices[1] : nullptr;
    linear.third = count > 2 ? &matrices[2] : nullptr;
  }
};

Table rounded(Table table) {
  for (auto& row : table) {
    for (double& value : row) value = round_to(static_cast<float>(value), WD_BF16);
  }
  return table;
}

// Empty if each value is the nearest in BF16, or as near but for FP32's errors.
std::string compare_rounded_once(const Table& got, const Table& want) {
  const Table nearest = rounded(want);
  for (size_t row = 0; row < want.size(); ++row) {
    for (size_t column = 0; column < want[row].size(); ++column) {
      const double exact = want[row][column];
      if (std::abs(got[row][column] - exact) <= std::abs(nearest[row][column] - exact) + 1e-5 * std::abs(exact))
        continue;
      return text("[", row, ",", column, "] is ", got[row][column], ", which is not ", exact, " rounded once");
    }
  }
  return "";
}

struct Problem {
  LinearSpec spec;
  Buffers buffers;
  std::vector<Projection> matrices;
  int width = width_for(spec.weights.format, spec.weights.hidden);
  Matrix2d x, addend, gain, sum, normed, y, residual;

  explicit Problem(LinearSpec given) : spec(std::move(given)) {
    int outputs = 0;
    for (const int rows : spec.rows) {
      ExpertsSpec weights = spec.weights;
      weights.experts = 1;
      weights.intermediate = round_up(rows, 8);
      weights.activation = WD_RELU2;  // which has no gate to fill
      weights.seed += matrices.size();
      const TestExperts experts = random_experts(weights);
      buffers.share(experts.buffers);
      matrices.push_back(experts.up);
      outputs = spec.activated ? rows : outputs + rows;
    }
    Random random(spec.tokens);
    x = Matrix2d(buffers, spec.tokens, width).fill(random, -2, 2);
    y = Matrix2d(buffers, spec.tokens, outputs, spec.y_dtype);
    if (spec.residual) residual = Matrix2d(buffers, spec.tokens, outputs, spec.y_dtype).fill(random, -1, 1);
    if (!spec.prologue) return;
    addend = Matrix2d(buffers, spec.tokens, width).fill(random, -9, 9);
    gain = Matrix2d(buffers, 1, width).fill(random, 0.25F, 2);
    sum = Matrix2d(buffers, spec.tokens, width);
    normed = Matrix2d(buffers, spec.tokens, width);
  }

  // For `count` tokens from `first`.
  void describe(Arguments& out, const Relocate& relocate, int first, int count) const {
    const auto at = [&](const Matrix2d& tensor) { return relocate(tensor.from(first).data); };
    for (size_t i = 0; i < matrices.size(); ++i) out.matrices.at(i) = matrices[i].view(relocate);
    out.point_at_matrices(matrices.size());
    std::array<int32_t, 3> rows{};
    std::ranges::copy(spec.rows, rows.begin());
    std::tie(out.linear.first_rows, out.linear.second_rows, out.linear.third_rows) = std::tuple_cat(rows);
    out.linear.format = spec.weights.format;
    out.linear.group_size = spec.weights.group_size;
    out.linear.activated = spec.activated ? 1 : 0;
    out.linear.activation = spec.weights.activation;
    out.linear.limit = spec.weights.limit;
    out.input = {sizeof out.input,
                 count,
                 width,
                 addend.data != nullptr ? 0.22F : 0,
                 at(x),
                 x.stride,
                 at(addend),
                 addend.stride,
                 relocate(gain.data),
                 0.5F,
                 0,
                 at(sum),
                 sum.stride,
                 at(normed),
                 normed.stride};
    out.output = {sizeof out.output,         at(y),        y.stride,       spec.y_dtype,
                  spec.residual ? 0.75F : 0, at(residual), residual.stride};
  }

  [[nodiscard]] size_t workspace_bytes(int tokens) const {
    size_t bytes = 0;
    EXPECT_EQ(wd_linear_workspace_bytes(width, tokens, &bytes), WD_OK);
    return bytes;
  }

  void run(const Variant& variant, int first, int count) const {
    run_on(variant, buffers, {y, sum, normed}, workspace_bytes(count),
           [&](const wd_context& context, const Relocate& to) {
             Arguments arguments;
             describe(arguments, to, first, count);
             arguments.linear.read_early = context.overlap_launch;
             return wd_linear_forward(&context, &arguments.linear, &arguments.input, &arguments.output);
           });
  }

  // Empty if a run matches the oracle.
  [[nodiscard]] std::string verdict(const Variant& variant) const {
    Arguments arguments;
    describe(arguments, in_place, 0, spec.tokens);
    const LinearCall call = checked_linear_call(&arguments.linear, &arguments.input, &arguments.output);
    Table want_y;
    Table want_sum;
    Table want_normed;
    for (int token = 0; token < spec.tokens; ++token) {
      want_y.push_back(reference_linear(call, token));
      want_sum.push_back(reference_sum(call.input, token));
      want_normed.push_back(reference_normed(call.input, token));
    }
    run(variant, 0, spec.tokens);
    std::string of_y = compare_close(y.table(), want_y);
    if (!spec.prologue) return of_y;
    return of_y + (sum.data == nullptr ? "" : compare_exact(sum.table(), rounded(want_sum))) +
           compare_rounded_once(normed.table(), want_normed);
  }
};

class LinearSuite : public Conformance {
 protected:
  void check_linear(LinearSpec spec) {
    spec.weights.format = format();
    expect_pass(Problem(spec).verdict(variant()), text(describe(spec.weights), ", ", spec.tokens, " tokens"));
  }
  // Sizes that only the GPU treats differently are not worth the CPU's time.
  static bool on_gpu() { return variant().device == WD_DEVICE_CUDA; }
  // The GPU gives a small matrix's tokens to different blocks. One variant gets too many rows for that.
  static int many_rows(int few) { return variant().overlap_launch ? 1088 + few : few; }
};

class EachFormat : public LinearSuite {};
WD_INSTANTIATE(EachFormat, each_format(step_variants()));
class Bf16Linear : public LinearSuite {};
WD_INSTANTIATE(Bf16Linear, each_variant(step_variants()));

TEST_P(EachFormat, ThreeMatricesWithTailsAndBiases) {
  for (const int tokens : {1, 8, 13, 35}) {
    check_linear({.weights = {.hidden = 296, .global_scales = true, .bias_dtype = WD_BF16},
                  .rows = {many_rows(37), 16, 3},
                  .tokens = tokens});
  }
}

TEST_P(EachFormat, PlainInputAndResidual) {
  for (const int tokens : {2, 9}) {
    check_linear({.weights = {.hidden = 1064, .padding = 4, .offset = 4},
                  .rows = {many_rows(33)},
                  .tokens = tokens,
                  .prologue = false,
                  .residual = true});
  }
}

TEST_P(EachFormat, ManyTokensInTallPanels) {
  check_linear({.weights = {.hidden = 264, .bias_dtype = WD_F16},
                .rows = {variant().overlap_launch ? 2100 : 20, 17, 49},
                .tokens = 18,
                .residual = true});
}

TEST_P(EachFormat, GatedMlp) {
  for (const int tokens : {1, 17}) {
    check_linear({.weights = {.hidden = 512, .bias_dtype = WD_F32, .limit = 2},
                  .rows = {many_rows(136), many_rows(136)},
                  .tokens = tokens,
                  .activated = true,
                  .y_dtype = WD_F32});
  }
}

TEST_P(EachFormat, RowsOfManyStages) {
  check_linear({.weights = {.hidden = on_gpu() ? 41000 : 4104}, .rows = {19}, .tokens = 2});
  if (on_gpu()) check_linear({.weights = {.hidden = 12288}, .rows = {32}, .tokens = 8, .prologue = false});
}

TEST_P(EachFormat, ATokensBitsDoNotDependOnItsBatch) {
  const Problem problem({.weights = {.format = format(), .hidden = on_gpu() ? 4352 : 320},
                         .rows = {many_rows(21), 16},
                         .tokens = 70,
                         .y_dtype = WD_F32});
  problem.run(variant(), 0, 70);
  const Table y = problem.y.table();
  const Table normed = problem.normed.table();
  for (const auto& [first, count] : {std::pair{69, 1}, {3, 4}, {11, 8}, {30, 33}}) {
    problem.run(variant(), first, count);
    expect_pass(compare_exact(problem.y.table(), y) + compare_exact(problem.normed.table(), normed), text(count));
  }
}

TEST_P(Bf16Linear, BeyondOneChunk) { check_linear({.weights = {.hidden = 64}, .tokens = 131, .residual = true}); }

TEST_P(Bf16Linear, ManyRows) {
  for (const int tokens : {1, 5}) {
    check_linear({.weights = {.hidden = 8}, .rows = {on_gpu() ? 49155 : 1027}, .tokens = tokens, .y_dtype = WD_F16});
  }
}

TEST_P(Bf16Linear, OtherActivations) {
  check_linear({.weights = {.activation = WD_GEGLU_TANH}, .rows = {64, 64}, .activated = true, .y_dtype = WD_F32});
  check_linear({.weights = {.activation = WD_RELU2}, .rows = {64}, .activated = true, .y_dtype = WD_F32});
}

TEST_P(Bf16Linear, TheResidualMayBeTheOutput) {
  Problem problem({.tokens = 9, .residual = true});
  problem.y = problem.residual;
  EXPECT_EQ(problem.verdict(variant()), "");
}

TEST_P(Bf16Linear, NanStaysInItsToken) {
  const Problem problem({.tokens = 4});
  problem.x.store(2, 77, kNan);
  problem.run(variant(), 0, 4);
  for (int token = 0; token < 4; ++token) EXPECT_EQ(std::isnan(problem.y.load(token, 5)), token == 2);
}

// As a router is called, which the GPU does in one launch.
TEST_P(Bf16Linear, ANormOfXAlone) {
  for (const auto& [width, tokens] : {std::pair{2888, 1}, {136, 21}, {on_gpu() ? 4096 : 64, 8}}) {
    Problem problem(
        {.weights = {.hidden = width, .bias_dtype = WD_F32}, .rows = {43}, .tokens = tokens, .y_dtype = WD_F32});
    problem.addend = problem.sum = {};
    EXPECT_EQ(problem.verdict(variant()), "") << width;
    const Table y = problem.y.table();
    problem.run(variant(), tokens - 1, 1);
    EXPECT_EQ(compare_exact(problem.y.table(), y), "") << width;
  }
}

TEST_P(Bf16Linear, TheNormAloneGivesTheSame) {
  const Problem problem({.weights = {.hidden = 5000}, .tokens = 2});
  problem.run(variant(), 0, 2);
  const Table sum = problem.sum.table();
  const Table normed = problem.normed.table();
  Random random(1);
  problem.sum.fill(random, 0, 1);
  problem.normed.fill(random, 0, 1);
  run_on(variant(), problem.buffers, {problem.sum, problem.normed}, 0,
         [&](const wd_context& context, const Relocate& to) {
           Arguments arguments;
           problem.describe(arguments, to, 0, 2);
           return wd_norm_forward(&context, &arguments.input);
         });
  EXPECT_EQ(compare_exact(problem.sum.table(), sum) + compare_exact(problem.normed.table(), normed), "");
}

// The oracle itself, against a sum worked by hand.
TEST(LinearOracle, KnownValues) {
  const Problem problem({.weights = {.hidden = 8}, .rows = {1}, .tokens = 1, .residual = true, .y_dtype = WD_F32});
  for (int k = 0; k < 8; ++k) {
    problem.x.store(0, k, 0);
    problem.addend.store(0, k, k == 0 ? 2 : 0);  // the mean square and epsilon add up to 1
    problem.gain.store(0, k, 3);
    problem.matrices[0].set_code(0, 0, k, code_of(WD_FORMAT_BF16, 4));
  }
  problem.residual.store(0, 0, 1);
  EXPECT_EQ(problem.verdict(step_variants().front()), "");
  EXPECT_EQ(problem.y.load(0, 0), 1 + 0.75F * 4 * 3 * 2);
}

TEST(LinearRefusals, NameTheField) {
  const Problem problem({.rows = {16, 8}, .residual = true});
  const auto refusal = [&](void (*spoil)(Arguments&), size_t missing = 0) {
    return refusal_of(problem.workspace_bytes(3) - missing, [&](const wd_context& context, const Relocate& to) {
      Arguments a;
      problem.describe(a, to, 0, 3);
      spoil(a);
      return wd_linear_forward(&context, &a.linear, &a.input, &a.output);
    });
  };
  EXPECT_EQ(refusal([](Arguments&) {}), "accepted");
  EXPECT_EQ(refusal([](Arguments& a) { a.input.tokens = 0, a.input.x = nullptr; }), "accepted");
  EXPECT_THAT(refusal([](Arguments&) {}, 1), HasSubstr("context.workspace_bytes"));
  EXPECT_THAT(refusal([](Arguments& a) { a.input.width = 12; }), HasSubstr("input.width"));
  EXPECT_THAT(refusal([](Arguments& a) { a.input.x_stride += 2; }), HasSubstr("input.x_stride"));
  EXPECT_THAT(refusal([](Arguments& a) { a.input.epsilon = -1; }), HasSubstr("input.epsilon"));
  EXPECT_THAT(refusal([](Arguments& a) { a.input.sum = in_place(a.input.addend); }),
              HasSubstr("input.sum overlaps input.addend"));
  EXPECT_THAT(refusal([](Arguments& a) { a.output.y = in_place(a.input.x); }), HasSubstr("output.y overlaps input.x"));
  EXPECT_THAT(refusal([](Arguments& a) { a.linear.first = nullptr; }), HasSubstr("linear.first is null"));
  EXPECT_THAT(refusal([](Arguments& a) { a.linear.third_rows = 8; }), HasSubstr("linear.third is null"));
  EXPECT_THAT(refusal([](Arguments& a) { a.linear.activated = 1; }), HasSubstr("second_rows is 8"));
  EXPECT_THAT(refusal([](Arguments& a) { a.linear.format = WD_FORMAT_MXFP4; }), HasSubstr("linear.first.scales"));
  EXPECT_THAT(refusal([](Arguments& a) { a.matrices[1].shard_offset = 8; }), HasSubstr("linear.second.shard_offset"));
}

}  // namespace
}  // namespace wd::test
