/* The rest of a decode step: dense projections with their norms and residuals, attention, embedding and argmax.
 *
 * The conventions are those of warpdecode.h. On CUDA these calls only enqueue kernels: they never allocate or
 * synchronise, and may be captured in a graph. They ignore context.kernel, and on CUDA context.tuning. No output may
 * overlap another tensor of its call, unless its field says so.
 *
 * A "vector" below is BF16, with an address and a stride that are multiples of 16.
 */
#ifndef WARPDECODE_STEP_H_
#define WARPDECODE_STEP_H_

#include <warpdecode/warpdecode.h>

/* NOLINTBEGIN(modernize-*,performance-enum-size): this header is C. */
#ifdef __cplusplus
extern "C" {
#endif

enum { WD_MAX_HEADS = 1024, WD_MAX_CONTEXT = 1 << 30 };

/* The input of a projection, and what is done to it first:
 *
 *   sum    = addend + x_scale * x
 *   normed = gain * sum / sqrt(mean(sum^2) + epsilon), or just the sum where there is no gain
 *
 * Both are worked out in FP32, and rounded once as they are stored.
 */
typedef struct wd_input {
  size_t size;
  int64_t tokens;
  int32_t width; /* K, a multiple of 8 */
  float x_scale; /* 0 means 1 */
  const void* x; /* vectors [T,K] */
  int64_t x_stride;
  const void* addend; /* optional vectors [T,K]: the residual stream */
  int64_t addend_stride;
  const void* gain; /* optional vector [K] */
  float epsilon;
  int32_t reserved;
  void* sum; /* optional output, vectors [T,K] */
  int64_t sum_stride;
  void* normed; /* likewise */
  int64_t normed_stride;
} wd_input;

/* Up to three matrices [N,K] that read the same input, such as q, k and v. Each is a wd_projection of one expert, with
 * its optional bias and global scale, and no shard_offset. N is any number from 1. */
typedef struct wd_linear {
  size_t size;
  int32_t format;     /* wd_format */
  int32_t group_size; /* as in wd_experts */
  const wd_projection* first;
  const wd_projection* second; /* optional */
  const wd_projection* third;  /* optional, after a second */
  int32_t first_rows;
  int32_t second_rows;
  int32_t third_rows;

  /* Zero: the matrices' results lie side by side in y. Nonzero: they are the gate and the up matrix of an MLP (for
   * WD_RELU2 the up matrix alone), and y has the first_rows activations. With a gate, that is a multiple of 8. */
  int32_t activated;
  int32_t activation; /* wd_activation; this and the next three as in wd_experts */
  float alpha;
  float beta;
  float limit;

  /* Nonzero promises that no earlier work on the stream is still writing the matrices or the gain. With
   * context.overlap_launch they then stream in while the kernel before this call runs. */
  int64_t read_early;
} wd_linear;

/* y = residual + scale * result, rounded once. */
typedef struct wd_output {
  size_t size;
  void* y; /* [T, all rows] */
  int64_t y_stride;
  int32_t y_dtype;      /* BF16 (default), F16 or F32 */
  float scale;          /* 0 means 1 */
  const void* residual; /* optional, with y's shape and type; may be y itself */
  int64_t residual_stride;
} wd_output;

/* Enough for wd_linear_forward with up to `tokens` tokens, on any device. It stops growing at 64 tokens. */
WD_API wd_status wd_linear_workspace_bytes(int32_t width, int64_t tokens, size_t* bytes);

/* result = W normed + bias. A token's bits never depend on its batch. */
WD_API wd_status wd_linear_forward(const wd_context* context, const wd_linear* linear, const wd_input* input,
                                   const wd_output* output);

/* Writes input.normed, and any input.sum. Needs no workspace. */
WD_API wd_status wd_norm_forward(const wd_context* context, const wd_input* input);

/* Over what the mean square of q, and that of k, is taken. */
typedef enum wd_norm_scope {
  WD_NORM_HEAD = 0,     /* each head; the gains are [D] */
  WD_NORM_ALL_HEADS = 1 /* all heads together; the gains are [heads * D] and [kv_heads * D] */
} wd_norm_scope;

typedef struct wd_attention {
  size_t size;
  int32_t heads;     /* of q: a multiple of kv_heads, up to WD_MAX_HEADS */
  int32_t kv_heads;  /* head h of q uses head h / (heads / kv_heads) of k and v */
  int32_t head_size; /* D: 64 or 128 */
  float scale;       /* of the scores; 0 means 1 / sqrt(D) */
  int32_t window;    /* 0 for none; otherwise a token sees that many keys, its own included */

  int32_t norm_scope; /* wd_norm_scope */
  const void* q_gain; /* optional vectors, both or neither: RMSNorm of q and k, before RoPE */
  const void* k_gain;
  float epsilon;

  int32_t rotary_size;        /* R: RoPE turns a head's first R values; a multiple of 16, or 0 for none */
  int32_t rotary_interleaved; /* zero: value i pairs with i + R/2; nonzero: 2i with 2i + 1 */

  int32_t sinks_dtype; /* BF16 (default), F16 or F32 */
  const void* sinks;   /* optional [heads]: one more logit in the softmax, with no value */

  /* Nonzero promises that the call before this one on the stream is a wd_linear_forward, which of this call's tensors
   * writes only q, k and v. With context.overlap_launch the rest is then read while that call runs. */
  int64_t read_early;
} wd_attention;

/* Keys and values, as vectors [pages, kv_heads, page_size, D] in any order of the first three axes. */
typedef struct wd_cache {
  size_t size;
  void* keys;
  void* values;
  int64_t page_stride; /* the strides serve both */
  int64_t head_stride;
  int64_t slot_stride;
  int32_t pages;
  int32_t page_size;

  /* NULL for a contiguous cache, where sequence t has page t and no other. Otherwise [T, pages_per_sequence]: slot s of
   * a sequence is slot s % page_size of its page s / page_size. Only entries that hold visible keys are read. */
  const int32_t* page_table;
  int64_t page_table_stride;
  int32_t pages_per_sequence;

  /* Token p of a sequence lies in slot p. Nonzero: in slot p % the sequence's slots, which a window has to fit. */
  int32_t ring;
} wd_cache;

/* One new token for each of T sequences. */
typedef struct wd_attention_batch {
  size_t size;
  int64_t tokens;
  const void* q; /* vectors [T, heads * D] */
  int64_t q_stride;
  const void* k; /* vectors [T, kv_heads * D] */
  int64_t k_stride;
  const void* v; /* likewise */
  int64_t v_stride;
  void* y; /* vectors [T, heads * D] */
  int64_t y_stride;

  const int32_t* lengths; /* [T]: a sequence's tokens, with the new one and any left padding */
  const int32_t* starts;  /* optional [T]: its first token after that padding */

  const void* cos; /* with RoPE: [angle_rows, R/2] each, with any attention factor multiplied in */
  const void* sin;
  int64_t angle_stride;
  int32_t angle_dtype;     /* BF16 (default), F16 or F32 */
  int32_t positions_dtype; /* I32 (default) or I64 */
  const void* positions;   /* optional [T]: each token's row of cos and sin. Without it, token t has row t. */
  int64_t angle_rows;      /* needed with positions */
} wd_attention_batch;

/* Enough for wd_attention_forward with up to `tokens` tokens, at any length and on any device: at most 5 MiB. Only
 * sizes are read. */
WD_API wd_status wd_attention_workspace_bytes(const wd_attention* attention, int64_t tokens, size_t* bytes);

/* Norms and turns q and k, stores k and v as token lengths[t] - 1, and attends to the visible tokens up to that one.
 *
 * A sequence whose length is not above its start gets zeros, and stores nothing. One whose length, start, position or
 * pages lie outside their tensors gets NaN, and nothing outside them is touched. */
WD_API wd_status wd_attention_forward(const wd_context* context, const wd_attention* attention, const wd_cache* cache,
                                      const wd_attention_batch* batch);

/* Token ids, and the rows that they come from or go to. */
typedef struct wd_tokens {
  size_t size;
  int64_t tokens;
  void* ids;          /* [T] */
  int32_t ids_dtype;  /* I32 (default) or I64 */
  int32_t vocabulary; /* V, up to WD_MAX_WIDTH */
} wd_tokens;

typedef struct wd_embedding {
  size_t size;
  const void* table; /* vectors [V, width] */
  int64_t table_stride;
  int32_t width;
  float scale; /* 0 means 1 */
} wd_embedding;

/* y[t] = scale * table[ids[t]], as vectors. An id outside [0,V) gives NaN. Needs no workspace. */
WD_API wd_status wd_embed(const wd_context* context, const wd_embedding* embedding, const wd_tokens* tokens, void* y,
                          int64_t y_stride);

/* ids[t] = the column of the largest of logits[t], which is [T,V] in BF16 (default), F16 or F32. Ties go to the lowest
 * column, and NaN counts as the largest, as in torch. Needs no workspace. */
WD_API wd_status wd_argmax(const wd_context* context, const void* logits, int64_t logits_stride, int32_t logits_dtype,
                           const wd_tokens* tokens);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*,performance-enum-size) */

#endif /* WARPDECODE_STEP_H_ */
