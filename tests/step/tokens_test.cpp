#include <gmock/gmock.h>

#include "step/harness.h"

namespace wd::test {
namespace {

WD_SUITE(TokensSuite, each_variant(step_variants()));

TEST_P(TokensSuite, EmbeddingScalesRowsAndSpoilsUnknownIds) {
  Buffers buffers;
  Random random(1);
  const Matrix2d table = Matrix2d(buffers, 11, 2888).fill(random, -1, 1);
  const Matrix2d ids(buffers, 1, 4, WD_I64);
  const Matrix2d y(buffers, 4, table.columns);
  Table want;
  for (const int id : {10, -1, 0, 11}) {
    ids.store_id(0, static_cast<int>(want.size()), id);
    want.push_back(id == 10 || id == 0 ? table.table()[id] : std::vector<double>(table.columns, kNan));
    for (double& value : want.back()) value *= 4;
  }
  run_on(variant(), buffers, {y}, 0, [&](const wd_context& context, const Relocate& to) {
    const wd_embedding embedding{sizeof embedding, to(table.data), table.stride, table.columns, 4};
    const wd_tokens tokens{sizeof tokens, y.rows, to(ids.data), WD_I64, table.rows};
    return wd_embed(&context, &embedding, &tokens, to(y.data), y.stride);
  });
  EXPECT_EQ(compare_exact(y.table(), want), "");
}

TEST_P(TokensSuite, ArgmaxTakesTheFirstOfTheLargest) {
  for (const wd_dtype dtype : {WD_BF16, WD_F16, WD_F32}) {
    for (const int skipped : {0, 1}) {  // columns, which leave the rows unaligned
      Buffers buffers;
      Random random(2);
      const int vocabulary = 9003;
      const Matrix2d logits = Matrix2d(buffers, 5, skipped + vocabulary, dtype).fill(random, -9, -1);
      const Matrix2d ids(buffers, 1, 5, WD_I32);
      const auto set = [&](int token, int column, float value) { logits.store(token, skipped + column, value); };
      set(0, vocabulary - 1, -0.5F);
      set(1, 8200, 3), set(1, 77, 3), set(1, 78, 3);
      set(2, 5, kInfinity), set(2, 4097, kNan);
      set(3, 0, -0.0F), set(3, 1, 0);
      for (int column = 0; column < vocabulary; ++column) set(4, column, -kInfinity);
      run_on(variant(), buffers, {ids}, 0, [&](const wd_context& context, const Relocate& to) {
        const wd_tokens tokens{sizeof tokens, logits.rows, to(ids.data), WD_DTYPE_DEFAULT, vocabulary};
        return wd_argmax(&context, to(logits.at(0, skipped)), logits.stride, dtype, &tokens);
      });
      EXPECT_THAT(std::span(ids.row<int32_t>(0), 5), testing::ElementsAre(vocabulary - 1, 77, 4097, 0, 0));
    }
  }
}

TEST(TokensRefusals, NameTheField) {
  Buffers buffers;
  const Matrix2d rows(buffers, 4, 8);
  const auto argmax = [&](void* ids, int32_t vocabulary) {
    return refusal_of(16, [&](const wd_context& context, const Relocate&) {
      const wd_tokens tokens{sizeof tokens, 1, ids, WD_I32, vocabulary};
      return wd_argmax(&context, rows.data, 0, WD_BF16, &tokens);
    });
  };
  EXPECT_THAT(argmax(rows.at(1, 0), 0), testing::HasSubstr("tokens.vocabulary"));
  EXPECT_THAT(argmax(nullptr, 8), testing::HasSubstr("tokens.ids is null"));
  EXPECT_THAT(argmax(rows.data, 8), testing::HasSubstr("tokens.ids overlaps"));
}

}  // namespace
}  // namespace wd::test
