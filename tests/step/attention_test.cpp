#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "ops/attention/reference.h"
#include "ops/attention/validate.h"
#include "step/harness.h"

namespace wd::test {
namespace {

using testing::HasSubstr;

struct AttentionSpec {
  int heads = 4;
  int kv_heads = 2;
  int head_size = 64;
  std::vector<int> lengths{1, 17, 70};
  std::vector<int> starts{};
  int slots = 0;      // of a sequence; 0 fits the longest
  int page_size = 0;  // 0 for a contiguous cache; pages are [slot, head, D]
  int window = 0;
  bool ring = false;
  bool norms = false;
  wd_norm_scope scope = WD_NORM_HEAD;
  int rotary_size = 0;
  bool interleaved = false;
  bool sinks = false;
  float scale = 0;
};

struct Arguments {
  wd_attention attention = sized<wd_attention>();
  wd_cache cache = sized<wd_cache>();
  wd_attention_batch batch = sized<wd_attention_batch>();
};

// Whatever a sequence cannot see is poison: other slots, and the entries of its table for other pages. The cache is
// addressed here without the library's own views, so that a mistake in those shows.
struct Problem {
  static constexpr int kAngleRows = 5;

  AttentionSpec spec;
  Buffers buffers;
  int tokens = static_cast<int>(spec.lengths.size());
  int slots = spec.slots != 0 ? spec.slots : std::max(1, std::ranges::max(spec.lengths));
  int page_size = spec.page_size != 0 ? spec.page_size : slots;
  int sequence_pages = ceil_div(slots, page_size);
  Matrix2d q, k, v, y, keys, values, q_gain, k_gain, sinks, cos, sin, table, lengths, starts, positions;

  explicit Problem(AttentionSpec given) : spec(std::move(given)) {
    Random random(7);
    const int size = spec.head_size;
    q = Matrix2d(buffers, tokens, spec.heads * size).fill(random, -3, 3);
    k = Matrix2d(buffers, tokens, spec.kv_heads * size).fill(random, -1, 1);
    v = Matrix2d(buffers, tokens, spec.kv_heads * size).fill(random, -1, 1);
    y = Matrix2d(buffers, tokens, spec.heads * size);
    keys = Matrix2d(buffers, tokens * sequence_pages * page_size * spec.kv_heads, size);
    values = Matrix2d(buffers, keys.rows, size);
    const bool whole = spec.scope == WD_NORM_ALL_HEADS;
    if (spec.norms) q_gain = Matrix2d(buffers, 1, whole ? q.columns : size).fill(random, 0.5F, 2);
    if (spec.norms) k_gain = Matrix2d(buffers, 1, whole ? k.columns : size).fill(random, 0.25F, 1);
    if (spec.sinks) sinks = Matrix2d(buffers, 1, spec.heads, WD_F32).fill(random, -1, 4);
    if (spec.rotary_size != 0) {
      cos = Matrix2d(buffers, kAngleRows, spec.rotary_size / 2, WD_F32).fill(random, -1, 1);
      sin = Matrix2d(buffers, kAngleRows, spec.rotary_size / 2, WD_F32).fill(random, -1, 1);
      positions = Matrix2d(buffers, 1, tokens, WD_I64);
    }
    if (spec.page_size != 0) table = Matrix2d(buffers, tokens, sequence_pages, WD_I32);
    lengths = Matrix2d(buffers, 1, tokens, WD_I32);
    if (!spec.starts.empty()) starts = Matrix2d(buffers, 1, tokens, WD_I32);
    for (int sequence = 0; sequence < tokens; ++sequence) fill_sequence(sequence, random);
  }

  // Pages run backwards, and the sequences take turns.
  [[nodiscard]] int page_of(int sequence, int slot) const {
    return (sequence_pages - 1 - slot / page_size) * tokens + sequence;
  }
  [[nodiscard]] int row_of(int sequence, int token, int head) const {
    const int slot = token % (sequence_pages * page_size);
    if (spec.page_size == 0) return (sequence * spec.kv_heads + head) * slots + slot;
    return (page_of(sequence, slot) * page_size + slot % page_size) * spec.kv_heads + head;
  }

  void fill_sequence(int sequence, Random& random) const {
    const int length = spec.lengths[sequence];
    const int start = spec.starts.empty() ? 0 : spec.starts[sequence];
    lengths.store_id(0, sequence, length);
    if (starts.data != nullptr) starts.store_id(0, sequence, start);
    if (positions.data != nullptr) positions.store_id(0, sequence, random.below(kAngleRows));
    for (int token = std::max(start, spec.window == 0 ? 0 : length - spec.window); token < length; ++token) {
      const int slot = token % (sequence_pages * page_size);
      if (table.data != nullptr) table.store_id(sequence, slot / page_size, page_of(sequence, slot));
      for (int i = 0; i < k.columns && token < length - 1; ++i) {
        keys.store(row_of(sequence, token, i / spec.head_size), i % spec.head_size, random.between(-1, 1));
        values.store(row_of(sequence, token, i / spec.head_size), i % spec.head_size, random.between(-1, 1));
      }
    }
  }

  // For `count` sequences from `first`, which has to be 0 in a contiguous cache.
  [[nodiscard]] Arguments describe(const Relocate& to, int first, int count) const {
    const auto at = [&](const Matrix2d& tensor) { return to(tensor.from(first).data); };
    const auto index = [&](const Matrix2d& list) {
      return reinterpret_cast<const int32_t*>(list.data == nullptr ? nullptr : to(list.at(0, first)));
    };
    const int64_t head_stride = keys.stride * (spec.page_size == 0 ? slots : 1);
    const int64_t slot_stride = keys.stride * (spec.page_size == 0 ? 1 : spec.kv_heads);
    return {{sizeof(wd_attention), spec.heads, spec.kv_heads, spec.head_size, spec.scale, spec.window, spec.scope,
             to(q_gain.data), to(k_gain.data), 0.125F, spec.rotary_size, spec.interleaved ? 1 : 0, WD_F32,
             to(sinks.data), 0},
            {sizeof(wd_cache), to(keys.data), to(values.data), keys.stride * page_size * spec.kv_heads, head_stride,
             slot_stride, tokens * sequence_pages, page_size, reinterpret_cast<const int32_t*>(at(table)), table.stride,
             sequence_pages, spec.ring ? 1 : 0},
            {sizeof(wd_attention_batch), count, at(q), q.stride, at(k), k.stride, at(v), v.stride, at(y), y.stride,
             index(lengths), index(starts), to(cos.data), to(sin.data), cos.stride, WD_F32, WD_I64, index(positions),
             kAngleRows}};
  }

  [[nodiscard]] size_t workspace_bytes(int count) const {
    size_t bytes = 0;
    const Arguments arguments = describe(in_place, 0, count);
    EXPECT_EQ(wd_attention_workspace_bytes(&arguments.attention, count, &bytes), WD_OK);
    return bytes;
  }

  // One head of the new token's place in the keys or the values.
  [[nodiscard]] Matrix2d new_head(const Matrix2d& cache, int sequence, int head) const {
    Matrix2d one = cache;
    one.data = cache.at(row_of(sequence, spec.lengths[sequence] - 1, head), 0);
    one.rows = 1;
    return one;
  }

  // Only y and the new tokens' places may change, and not those of the sequences in `idle`.
  void run(const Variant& variant, int first, int count, const std::vector<int>& idle = {}) const {
    std::vector<Matrix2d> outputs{y};
    for (int sequence = first; sequence < first + count; ++sequence) {
      for (int head = 0; head < spec.kv_heads && std::ranges::count(idle, sequence) == 0; ++head) {
        outputs.insert(outputs.end(), {new_head(keys, sequence, head), new_head(values, sequence, head)});
      }
    }
    run_on(variant, buffers, outputs, workspace_bytes(count), [&](const wd_context& context, const Relocate& to) {
      Arguments arguments = describe(to, first, count);
      arguments.attention.read_early = context.overlap_launch;
      return wd_attention_forward(&context, &arguments.attention, &arguments.cache, &arguments.batch);
    });
  }

  [[nodiscard]] Table new_tokens(const Matrix2d& cache) const {
    Table all(tokens);
    for (int i = 0; i < tokens * spec.kv_heads; ++i) {
      const std::vector<double> head = new_head(cache, i / spec.kv_heads, i % spec.kv_heads).table()[0];
      all[i / spec.kv_heads].insert(all[i / spec.kv_heads].end(), head.begin(), head.end());
    }
    return all;
  }

  // Empty if a run matches the oracle.
  [[nodiscard]] std::string verdict(const Variant& variant) const {
    const Arguments arguments = describe(in_place, 0, tokens);
    const AttentionCall call = checked_attention_call(&arguments.attention, &arguments.cache, &arguments.batch);
    Table want_y;
    Table want_keys;
    for (int sequence = 0; sequence < tokens; ++sequence) {
      const ReferenceAttention want = reference_attention(call, sequence);
      want_y.push_back(want.y);
      want_keys.push_back(want.key);
    }
    run(variant, 0, tokens);
    return compare_close(y.table(), want_y) + compare_close(new_tokens(keys), want_keys) +
           compare_exact(new_tokens(values), v.table());
  }
};

class AttentionSuite : public Conformance {
 protected:
  static std::string verdict(const AttentionSpec& spec) { return Problem(spec).verdict(variant()); }
  // Lengths that only the GPU treats differently are not worth the CPU's time.
  static int on_gpu(int there, int here) { return variant().device == WD_DEVICE_CUDA ? there : here; }
};
WD_INSTANTIATE(AttentionSuite, each_variant(step_variants()));

TEST_P(AttentionSuite, HeadNormsAndRope) {
  EXPECT_EQ(
      verdict({.heads = 16, .head_size = 128, .lengths = {1, 2, 16, 17, 65, 128}, .norms = true, .rotary_size = 128}),
      "");
}

TEST_P(AttentionSuite, NormsOverAllHeadsAndPartialRope) {
  for (const int size : {64, 128}) {
    EXPECT_EQ(verdict({.heads = 18,
                       .kv_heads = 3,
                       .head_size = size,
                       .norms = true,
                       .scope = WD_NORM_ALL_HEADS,
                       .rotary_size = 48,
                       .interleaved = size == 64}),
              "");
  }
}

TEST_P(AttentionSuite, AnyNumberOfHeadsInAGroup) {
  for (const int group : {1, 3, 12, 17, 40}) {
    EXPECT_EQ(verdict({.heads = 2 * group, .lengths = {on_gpu(300, 30), 5}, .scale = 0.05F}), "") << group;
  }
}

TEST_P(AttentionSuite, SinksWindowsAndLeftPadding) {
  for (const int window : {1, 40, 200}) {
    EXPECT_EQ(verdict({.lengths = {9, 260, 260, 41},
                       .starts = {8, 0, 231, 0},
                       .window = window,
                       .rotary_size = 64,
                       .sinks = true}),
              "")
        << window;
  }
}

TEST_P(AttentionSuite, Pages) {
  for (const int page_size : {1, 7, 16}) {
    EXPECT_EQ(verdict({.head_size = 128, .lengths = {150, 33, 1}, .starts = {20, 0, 0}, .page_size = page_size}), "");
  }
}

TEST_P(AttentionSuite, Rings) {
  EXPECT_EQ(verdict({.lengths = {3, 128, 129, 1000}, .slots = 128, .window = 128, .ring = true}), "");
  EXPECT_EQ(verdict({.lengths = {WD_MAX_CONTEXT, 207}, .slots = 160, .page_size = 16, .window = 150, .ring = true}),
            "");
}

TEST_P(AttentionSuite, LongContexts) {
  EXPECT_EQ(verdict({.heads = 2, .kv_heads = 1, .head_size = 128, .lengths = {on_gpu(20001, 1001)}, .sinks = true}),
            "");
  EXPECT_EQ(verdict({.lengths = {on_gpu(3000, 300), 129, 4}, .page_size = 16, .sinks = true}), "");
}

TEST_P(AttentionSuite, ATokensBitsDoNotDependOnItsBatch) {
  std::vector<int> lengths(on_gpu(40, 4), 140);
  lengths[1] = on_gpu(2500, 250);
  const Problem problem({.lengths = lengths, .page_size = 16, .norms = true, .rotary_size = 32});
  EXPECT_EQ(problem.verdict(invariant(variant())), "");
  const Table all = problem.y.table();
  for (const int first : {1, 3}) problem.run(invariant(variant()), first, 1);
  EXPECT_EQ(compare_exact(problem.y.table(), all), "");
}

TEST_P(AttentionSuite, EmptySequencesGetZerosAndFaultyOnesNan) {
  for (const int length : {20, 200}) {
    const Problem problem({.lengths = std::vector(9, length),
                           .starts = std::vector(9, 0),
                           .slots = round_up(length, 16),
                           .page_size = 16,
                           .rotary_size = 16,
                           .sinks = true});
    problem.lengths.store_id(0, 1, 0);
    problem.starts.store_id(0, 2, length);
    problem.lengths.store_id(0, 3, problem.slots + 1);
    problem.lengths.store_id(0, 4, -1);
    problem.starts.store_id(0, 5, -1);
    problem.positions.store_id(0, 6, Problem::kAngleRows);
    problem.table.store_id(7, problem.sequence_pages - 1, 9 * problem.sequence_pages);
    problem.table.store_id(8, 0, -1);
    problem.run(variant(), 0, 9, {1, 2, 3, 4, 5, 6, 7});
    const Table y = problem.y.table();
    EXPECT_TRUE(std::ranges::all_of(y[0], [](double value) { return std::isfinite(value); }));
    for (int sequence = 1; sequence < 9; ++sequence) {
      const std::vector<double> want(y[0].size(), sequence <= 2 ? 0 : kNan);
      EXPECT_EQ(compare_exact({y[sequence]}, {want}), "") << sequence;
    }
  }
}

// The oracle itself, by hand: a quarter turn takes q from value 0 to value 8, where only the old key has anything.
TEST(AttentionOracle, KnownValues) {
  const Problem problem({.heads = 1, .kv_heads = 1, .lengths = {2}, .rotary_size = 16, .sinks = true, .scale = 0.5F});
  Random random(1);
  for (const Matrix2d& zeros : {problem.q, problem.k, problem.keys, problem.cos, problem.sinks})
    zeros.fill(random, 0, 0);
  problem.sin.fill(random, 1, 1);
  problem.values.fill(random, 1, 1);
  problem.v.fill(random, 3, 3);
  problem.q.store(0, 0, 2);
  problem.keys.store(0, 8, 1);
  EXPECT_EQ(problem.verdict(step_variants().front()), "");
  EXPECT_NEAR(problem.y.load(0, 0), (std::exp(1) + 3) / (std::exp(1) + 2), 0.005);
}

TEST(AttentionRefusals, NameTheField) {
  const Problem problem({.norms = true, .rotary_size = 32});
  const auto refusal = [&](void (*spoil)(Arguments&), size_t missing = 0) {
    return refusal_of(problem.workspace_bytes(3) - missing, [&](const wd_context& context, const Relocate& to) {
      Arguments a = problem.describe(to, 0, 3);
      spoil(a);
      return wd_attention_forward(&context, &a.attention, &a.cache, &a.batch);
    });
  };
  EXPECT_EQ(refusal([](Arguments&) {}), "accepted");
  EXPECT_THAT(refusal([](Arguments&) {}, 1), HasSubstr("context.workspace_bytes"));
  EXPECT_THAT(refusal([](Arguments& a) { a.attention.head_size = 96; }), HasSubstr("attention.head_size"));
  EXPECT_THAT(refusal([](Arguments& a) { a.attention.heads = 3; }), HasSubstr("attention.heads"));
  EXPECT_THAT(refusal([](Arguments& a) { a.attention.k_gain = nullptr; }), HasSubstr("only one of q_gain and k_gain"));
  EXPECT_THAT(refusal([](Arguments& a) { a.attention.rotary_size = 128; }), HasSubstr("attention.rotary_size"));
  EXPECT_THAT(refusal([](Arguments& a) { a.attention.rotary_size = 0; }), HasSubstr("batch.cos"));
  EXPECT_THAT(refusal([](Arguments& a) { a.cache.pages = 2; }), HasSubstr("cache.pages"));
  EXPECT_THAT(refusal([](Arguments& a) { a.cache.ring = 1; }), HasSubstr("attention.window"));
  EXPECT_THAT(refusal([](Arguments& a) { a.cache.head_stride = a.cache.slot_stride; }), HasSubstr("heads overlap"));
  EXPECT_THAT(refusal([](Arguments& a) { a.batch.lengths = nullptr; }), HasSubstr("batch.lengths"));
  EXPECT_THAT(refusal([](Arguments& a) { a.batch.angle_rows = 0; }), HasSubstr("batch.angle_rows"));
  EXPECT_THAT(refusal([](Arguments& a) { a.batch.y = in_place(a.batch.q); }), HasSubstr("batch.y overlaps batch.q"));
}

}  // namespace
}  // namespace wd::test
