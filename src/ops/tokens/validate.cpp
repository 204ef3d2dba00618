#include "ops/tokens/validate.h"

#include "ops/tensors.h"

namespace wd {
namespace {

TokenIds checked_tokens(const wd_tokens* pointer) {
  const wd_tokens given = read_sized(pointer, "tokens");
  require_range(given.tokens, 0, kMaxTokens, {"tokens", "tokens"});
  require_range(given.vocabulary, 1, WD_MAX_WIDTH, {"tokens", "vocabulary"});
  const wd_dtype dtype = checked_dtype(given.ids_dtype, {WD_I32, WD_I64}, {"tokens", "ids_dtype"});
  return {given.tokens, given.vocabulary,
          given.tokens == 0 ? Rows{} : checked_rows(given.ids, 0, dtype, 1, {"tokens", "ids"}, "")};
}

Footprint footprint_of(const TokenIds& tokens) { return {tokens.ids, tokens.count, 1, {"tokens", "ids"}}; }

}  // namespace

EmbedCall checked_embed_call(const wd_embedding* embedding, const wd_tokens* tokens, void* y, int64_t y_stride) {
  const wd_embedding given = read_sized(embedding, "embedding");
  require_width(given.width, {"embedding", "width"});
  EmbedCall call{};
  call.tokens = checked_tokens(tokens);
  call.table = checked_vectors(given.table, given.table_stride, given.width, {"embedding", "table"}, "table_stride");
  call.width = given.width;
  call.scale = checked_factor(given.scale, {"embedding", "scale"});
  if (call.tokens.count == 0) return call;
  call.y = checked_vectors(y, y_stride, given.width, {"wd_embed", "y"}, "y_stride");
  require_apart({{call.y, call.tokens.count, call.width, {"wd_embed", "y"}}},
                {footprint_of(call.tokens), {call.table, call.tokens.vocabulary, call.width, {"embedding", "table"}}});
  return call;
}

ArgmaxCall checked_argmax_call(const void* logits, int64_t stride, int32_t dtype, const wd_tokens* tokens) {
  ArgmaxCall call{checked_tokens(tokens), {}};
  if (call.tokens.count == 0) return call;
  const Field field{"wd_argmax", "logits"};
  call.logits = checked_rows(logits, stride, bf16_by_default(dtype, {"wd_argmax", "logits_dtype"}),
                             call.tokens.vocabulary, field, "logits_stride");
  require_apart({footprint_of(call.tokens)}, {{call.logits, call.tokens.count, call.tokens.vocabulary, field}});
  return call;
}

}  // namespace wd
