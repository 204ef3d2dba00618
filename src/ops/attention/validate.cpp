#include "ops/attention/validate.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "base/error.h"
#include "ops/tensors.h"

namespace wd {
namespace {

constexpr int64_t kVectorBytes = 16;
constexpr double kLargestCacheBytes = 0x1p50;

Attention checked_attention(const wd_attention* pointer) {
  Attention attention = checked_attention_shape(pointer);
  const wd_attention given = read_sized(pointer, "attention");
  require((given.q_gain == nullptr) == (given.k_gain == nullptr), "attention has only one of q_gain and k_gain");
  const auto gain = [&](const void* data, int heads, const char* name) {
    const int64_t width = int64_t{attention.norms_all_heads ? heads : 1} * given.head_size;
    return optional_vectors(data, 0, width, {"attention", name}, "");
  };
  attention.q_gain = gain(given.q_gain, given.heads, "q_gain");
  attention.k_gain = gain(given.k_gain, given.kv_heads, "k_gain");
  if (given.sinks != nullptr) {
    attention.sinks = checked_rows(given.sinks, 0, bf16_by_default(given.sinks_dtype, {"attention", "sinks_dtype"}),
                                   given.heads, {"attention", "sinks"}, "");
  }
  return attention;
}

// Two heads or slots in one place would be written at once, and read as each other.
void require_distinct_places(const Cache& cache, int kv_heads, int64_t head_bytes) {
  std::array<std::pair<int64_t, int>, 3> axes{
      {{cache.page_stride, cache.pages}, {cache.head_stride, kv_heads}, {cache.slot_stride, cache.page_size.divisor}}};
  std::ranges::sort(axes);
  auto extent = static_cast<double>(head_bytes);
  for (const auto& [stride, count] : axes) {
    require(count == 1 || static_cast<double>(stride) >= extent, "the strides of cache make its heads overlap");
    extent += static_cast<double>(stride) * (count - 1);
  }
  require(extent <= kLargestCacheBytes, "the strides of cache span {} bytes", extent);
}

Cache checked_cache(const wd_cache* pointer, const Attention& attention, int64_t tokens) {
  const wd_cache given = read_sized(pointer, "cache");
  require_pointer(given.keys, kVectorBytes, {"cache", "keys"});
  require_pointer(given.values, kVectorBytes, {"cache", "values"});
  require(given.keys != given.values, "cache.keys and cache.values are the same");
  require_range(given.pages, given.page_table == nullptr ? tokens : 1, kMaxTokens, {"cache", "pages"});
  require_range(given.page_size, 1, WD_MAX_CONTEXT, {"cache", "page_size"});

  Cache cache{};
  cache.keys = static_cast<uint8_t*>(given.keys);
  cache.values = static_cast<uint8_t*>(given.values);
  cache.pages = given.pages;
  cache.slots = cache.page_size = FastDivisor::of(given.page_size);
  const int64_t head_bytes = int64_t{attention.head_size} * dtype_bytes(WD_BF16);
  const auto stride = [&](int64_t value, int64_t packed, const char* name) {
    return checked_stride(value, packed, head_bytes, kVectorBytes, {"cache", name});
  };
  cache.slot_stride = stride(given.slot_stride, head_bytes, "slot_stride");
  cache.head_stride = stride(given.head_stride, given.page_size * head_bytes, "head_stride");
  cache.page_stride = stride(given.page_stride, given.page_size * head_bytes * attention.kv_heads, "page_stride");
  require_distinct_places(cache, attention.kv_heads, head_bytes);
  if (given.page_table != nullptr) {
    require_range(given.pages_per_sequence, 1, WD_MAX_CONTEXT / given.page_size, {"cache", "pages_per_sequence"});
    cache.slots = FastDivisor::of(given.pages_per_sequence * given.page_size);
    cache.page_table = checked_rows(given.page_table, given.page_table_stride, WD_I32, given.pages_per_sequence,
                                    {"cache", "page_table"}, "page_table_stride");
  }
  cache.ring = given.ring != 0;
  require(!cache.ring || attention.window <= cache.slots.divisor,
          "cache.ring is set, so attention.window must be from 1 to a sequence's {} slots", cache.slots.divisor);
  return cache;
}

void add_angles(AttentionCall& call, const wd_attention_batch& given) {
  call.angle_rows = given.tokens;
  if (call.attention.rotary_size == 0) {
    require(given.cos == nullptr && given.sin == nullptr, "batch.cos or sin is set, but attention.rotary_size is 0");
    return;
  }
  const wd_dtype dtype = bf16_by_default(given.angle_dtype, {"batch", "angle_dtype"});
  const int angles = call.attention.rotary_size / 2;
  call.cos = checked_rows(given.cos, given.angle_stride, dtype, angles, {"batch", "cos"}, "angle_stride");
  call.sin = checked_rows(given.sin, given.angle_stride, dtype, angles, {"batch", "sin"}, "angle_stride");
  if (given.positions == nullptr) return;
  require_range(given.angle_rows, 1, WD_MAX_CONTEXT, {"batch", "angle_rows"});
  call.angle_rows = given.angle_rows;
  const wd_dtype index_dtype = checked_dtype(given.positions_dtype, {WD_I32, WD_I64}, {"batch", "positions_dtype"});
  call.positions = checked_rows(given.positions, 0, index_dtype, 1, {"batch", "positions"}, "");
}

}  // namespace

Attention checked_attention_shape(const wd_attention* attention) {
  const wd_attention given = read_sized(attention, "attention");
  require_range(given.kv_heads, 1, WD_MAX_HEADS, {"attention", "kv_heads"});
  require_range(given.heads, 1, WD_MAX_HEADS, {"attention", "heads"});
  require_multiple(given.heads, given.kv_heads, {"attention", "heads"});
  if (given.head_size != 64 && given.head_size != kLargestHead) {
    fail(ErrorKind::kUnsupported, "attention.head_size is {}; it must be 64 or 128", given.head_size);
  }
  require_range(given.window, 0, WD_MAX_CONTEXT, {"attention", "window"});
  require_known(given.norm_scope, WD_NORM_ALL_HEADS, {"attention", "norm_scope"});
  require_range(given.rotary_size, 0, given.head_size, {"attention", "rotary_size"});
  require_multiple(given.rotary_size, 16, {"attention", "rotary_size"});

  Attention checked{};
  checked.heads = given.heads;
  checked.kv_heads = given.kv_heads;
  checked.head_size = given.head_size;
  checked.group = given.heads / given.kv_heads;
  checked.window = given.window == 0 ? WD_MAX_CONTEXT + 1 : given.window;
  checked.scale = given.scale == 0 ? 1 / std::sqrt(static_cast<float>(given.head_size))
                                   : checked_factor(given.scale, {"attention", "scale"});
  checked.epsilon = checked_epsilon(given.epsilon, {"attention", "epsilon"});
  checked.norms_all_heads = given.norm_scope == WD_NORM_ALL_HEADS;
  checked.rotary_size = given.rotary_size;
  checked.rotary_interleaved = given.rotary_interleaved != 0;
  checked.read_early = given.read_early != 0;
  return checked;
}

AttentionCall checked_attention_call(const wd_attention* attention, const wd_cache* cache,
                                     const wd_attention_batch* batch) {
  AttentionCall call{};
  call.attention = checked_attention(attention);
  const wd_attention_batch given = read_sized(batch, "batch");
  require_range(given.tokens, 0, kMaxTokens, {"batch", "tokens"});
  call.tokens = given.tokens;
  if (given.tokens == 0) return call;

  call.cache = checked_cache(cache, call.attention, given.tokens);
  const int wide = call.attention.heads * call.attention.head_size;
  const int narrow = call.attention.kv_heads * call.attention.head_size;
  call.q = checked_vectors(given.q, given.q_stride, wide, {"batch", "q"}, "q_stride");
  call.k = checked_vectors(given.k, given.k_stride, narrow, {"batch", "k"}, "k_stride");
  call.v = checked_vectors(given.v, given.v_stride, narrow, {"batch", "v"}, "v_stride");
  call.y = checked_vectors(given.y, given.y_stride, wide, {"batch", "y"}, "y_stride");
  require_apart({{call.y, given.tokens, wide, {"batch", "y"}}}, {{call.q, given.tokens, wide, {"batch", "q"}},
                                                                 {call.k, given.tokens, narrow, {"batch", "k"}},
                                                                 {call.v, given.tokens, narrow, {"batch", "v"}}});
  require_pointer(given.lengths, sizeof(int32_t), {"batch", "lengths"});
  call.lengths = given.lengths;
  call.starts = optional_array(given.starts, {"batch", "starts"});
  add_angles(call, given);
  return call;
}

}  // namespace wd
