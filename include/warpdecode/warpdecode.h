/* warpdecode: a Mixture-of-Experts layer for decode and prefill.
 *
 * T tokens, H hidden size, I intermediate size, E experts, k experts a token.
 *
 * Every struct starts with its size. Zero the struct, set `size` to its sizeof, then fill what you need: zero is the
 * default of every field, and later releases only append fields. A stride of 0 means densely packed. Strides are in
 * bytes. Data pointers belong to the device named in the wd_context; the structs themselves are host memory, and are
 * not kept after a call returns.
 */
#ifndef WARPDECODE_WARPDECODE_H_
#define WARPDECODE_WARPDECODE_H_

/* NOLINTBEGIN(modernize-*,performance-enum-size): this header is C. */
#include <stddef.h>
#include <stdint.h>

#define WD_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

enum { WD_MAX_EXPERTS = 1024, WD_MAX_TOP_K = 32, WD_MAX_WIDTH = 1 << 20 };

typedef enum wd_status {
  WD_OK = 0,
  WD_INVALID_ARGUMENT = 1,
  WD_UNSUPPORTED = 2,
  WD_BAD_FILE = 3,
  WD_DEVICE_ERROR = 4,
  WD_OUT_OF_MEMORY = 5,
  WD_INTERNAL_ERROR = 6
} wd_status;

typedef enum wd_dtype {
  WD_DTYPE_DEFAULT = 0, /* each field says what its default is */
  WD_BF16 = 1,
  WD_F16 = 2,
  WD_F32 = 3,
  WD_I32 = 4,
  WD_I64 = 5,
  WD_E8M0 = 6,
  WD_E4M3 = 7
} wd_dtype;

/* Weights are row-major [N,K]. Four-bit codes hold the even k in the low nibble. */
typedef enum wd_format {
  WD_FORMAT_BF16 = 0,
  WD_FORMAT_MXFP8 = 1,       /* E4M3 x E8M0 scales [N, K/32] */
  WD_FORMAT_FP8_BLOCK = 2,   /* E4M3 x scales [ceil(N/128), ceil(K/128)] */
  WD_FORMAT_FP8_CHANNEL = 3, /* E4M3 x scales [N] */
  WD_FORMAT_FP8_TENSOR = 4,  /* E4M3 x one scale */
  WD_FORMAT_MXFP4 = 5,       /* E2M1 x E8M0 scales [N, K/32] */
  WD_FORMAT_NVFP4 = 6,       /* E2M1 x E4M3 scales [N, K/16] x a global scale */
  WD_FORMAT_INT4 = 7,        /* (code - 8) x scales [N, K/group] */
  WD_FORMAT_INT4_ZP = 8,     /* (code - zero point) x scales [N, K/group] */
  WD_FORMAT_BF16_PACKED = 9  /* BF16 without loss in about 12 bits, made by wd_pack; K is a multiple of 32 */
} wd_format;

/* g and u are the gate and up results after their biases. With a limit, g = min(g, limit), u = clamp(u, +-limit). */
typedef enum wd_activation {
  WD_SWIGLU = 0,       /* g * sigmoid(alpha * g) * (u + beta) */
  WD_GEGLU_TANH = 1,   /* gelu_tanh(g) * (u + beta) */
  WD_RELU2 = 2,        /* max(u, 0)^2, with no gate matrix */
  WD_SWIGLU_CAPPED = 3 /* as WD_SWIGLU, but the limit caps g * sigmoid(alpha * g), not g; alpha is positive */
} wd_activation;

typedef enum wd_scoring {
  WD_SCORE_SOFTMAX = 0,      /* softmax over all experts, then top-k */
  WD_SCORE_TOPK_SOFTMAX = 1, /* top-k, then softmax over the chosen */
  WD_SCORE_SIGMOID = 2,
  WD_SCORE_SQRT_SOFTPLUS = 3,
  WD_SCORE_SPARSEMIXER = 4 /* top-k, then for each a softmax over itself and the lower logits near it: see `jitter` */
} wd_scoring;

typedef enum wd_group_score { WD_GROUP_MAX = 0, WD_GROUP_TOP2_SUM = 1 } wd_group_score;
typedef enum wd_device { WD_DEVICE_CPU = 0, WD_DEVICE_CUDA = 1 } wd_device;

/* The GPU's designs. TILE leaves the choice between the tile and ring designs to the planner. */
typedef enum wd_kernel {
  WD_KERNEL_AUTO = 0,
  WD_KERNEL_SCALAR = 1,
  WD_KERNEL_TILE = 2,
  WD_KERNEL_GROUPED = 3
} wd_kernel;

/* One projection of every expert, read in place: gate and up are [E,I,H], down is [E,H,I]. */
typedef struct wd_projection {
  size_t size;
  const void* weights; /* address and strides are multiples of 4; multiples of 16 are faster */
  int64_t expert_stride;
  int64_t row_stride;

  const void* scales;
  int64_t scale_expert_stride;
  int64_t scale_row_stride;
  int32_t scale_dtype; /* fixed by the MX formats and NVFP4; otherwise F32 (default), BF16, F16 or E8M0 */

  /* For a tensor-parallel shard: the index, in the whole layer, of its first neuron (a row of gate and up, a column of
   * down), a multiple of 8. `weights` points at that neuron; `scales` and `zero_points` at the block that holds it. */
  int32_t shard_offset;

  const void* zero_points; /* INT4_ZP: 32-bit words [ceil(N/8), K/group], row n in nibble n % 8 */
  int64_t zero_expert_stride;
  int64_t zero_row_stride;

  const float* global_scales; /* optional, any format: one multiplier an expert */
  int64_t global_scale_stride;

  const void* bias; /* optional [E,N]. Among tensor-parallel shards, only one passes the down bias. */
  int64_t bias_expert_stride;
  int64_t bias_stride;
  int32_t bias_dtype; /* BF16 (default), F16 or F32 */
  int32_t reserved;

  const void* exceptions; /* BF16_PACKED: an 8-byte record for each row, [N] */
  int64_t exception_expert_stride;
  int64_t exception_row_stride;
  const void*
      exception_list; /* what the records have no room for. A slice of experts, rows or columns keeps it whole. */
  int64_t exception_list_bytes;
} wd_projection;

typedef struct wd_experts {
  size_t size;
  int32_t num_experts;  /* E, 1 to WD_MAX_EXPERTS */
  int32_t hidden;       /* H, a multiple of 8 */
  int32_t intermediate; /* I, a multiple of 8 */
  int32_t format;       /* wd_format */
  int32_t group_size;   /* INT4: a power of two from 32 (default 128), or -1 for one group a row */
  int32_t activation;   /* wd_activation */
  float alpha;          /* 0 means 1 */
  float beta;
  float limit;               /* 0 means none */
  int32_t weight_on_input;   /* nonzero: expert(w x) in place of w expert(x) */
  const wd_projection* gate; /* NULL for WD_RELU2 */
  const wd_projection* up;
  const wd_projection* down;
  const int32_t* expert_map; /* optional, for expert parallelism: [expert_map_size], a local expert or -1 for each id */
  int64_t expert_map_size;
} wd_experts;

typedef struct wd_router {
  size_t size;
  int32_t num_experts;
  int32_t hidden;
  const void* weights; /* [E,H]; may be NULL when the batch brings logits */
  int64_t row_stride;
  int32_t dtype;               /* BF16 (default), F16 or F32 */
  int32_t logit_dtype;         /* the matmul's result is rounded to this: F32 (default), BF16 or F16 */
  const float* logit_bias;     /* optional [E], added in the matmul */
  const float* selection_bias; /* optional [E], added to the scores for the choice alone */
  int32_t scoring;             /* wd_scoring */
  int32_t renormalize;         /* nonzero: the chosen weights are divided by their sum */
  float scale;                 /* then multiplied by this; 0 means 1 */
  int32_t num_groups;          /* 0 or 1 for none; at most 32 equal runs of experts */
  int32_t kept_groups;
  int32_t group_score; /* wd_group_score */
  float jitter;        /* SPARSEMIXER: l is near the chosen logit m while m - l <= 2 * jitter * max(|l|, m) */
  int32_t reserved;
} wd_router;

typedef struct wd_block {
  size_t size;
  const wd_router* router; /* NULL: the batch brings the routing */
  const wd_experts* experts;
  const wd_experts* shared;  /* optional, with num_experts = 1 */
  const void* shared_gate;   /* optional [H]: the shared expert is multiplied by sigmoid(x . shared_gate) */
  int32_t shared_gate_dtype; /* BF16 (default), F16 or F32 */
  int32_t reserved;
} wd_block;

/* The tensors of one step. Each stride is from one token to the next. */
typedef struct wd_batch {
  size_t size;
  int64_t tokens;
  int32_t top_k;   /* 1 to WD_MAX_TOP_K */
  int32_t x_dtype; /* BF16 (default); F16 and F32 are rounded to BF16 for the experts */
  const void* x;   /* [T,H] */
  int64_t x_stride;

  /* [T,k]. Read by the experts: an id outside [0,E) is skipped, and repeated ids all count. Written where there is a
   * router, best first; wd_block_forward then accepts NULL for both. */
  void* ids;
  int64_t ids_stride;
  void* routing_weights;
  int64_t routing_weights_stride;
  int32_t ids_dtype;             /* I32 (default) or I64 */
  int32_t routing_weights_dtype; /* F32 (default), BF16 or F16 */

  void* y; /* [T,H]; may be x itself, but may not overlap it otherwise */
  int64_t y_stride;
  int32_t y_dtype; /* BF16 (default), F16 or F32 */

  int32_t logits_dtype; /* F32 (default), BF16 or F16 */
  const void* logits;   /* optional [T,E], in place of the router's matmul */
  int64_t logits_stride;
} wd_batch;

typedef struct wd_context {
  size_t size;
  int32_t device;  /* wd_device. CUDA calls run on the current device. */
  int32_t kernel;  /* wd_kernel; the CPU has one kernel and ignores it */
  void* stream;    /* cudaStream_t */
  void* workspace; /* 16-byte aligned, with any contents; one for each call in flight */
  size_t workspace_bytes;
  int32_t threads; /* CPU: 0 means every core that the process may use */
  /* Nonzero: the call's first kernel is a programmatic dependent launch (sm_90 and up). It still reads nothing until
   * the kernel before it has finished. */
  int32_t overlap_launch;
  const char* tuning; /* optional "name=value,..." overrides of the launch parameters, in place of the tuning table */
  /* Nonzero: a token's bits depend neither on the other tokens nor on their number. Otherwise CUDA takes the fastest
   * kernels for the number of tokens. The CPU is always invariant. */
  int64_t batch_invariant;
} wd_context;

/* How a call runs. The strings last as long as the library. */
typedef struct wd_plan {
  size_t size;
  const char* name;        /* the routed experts' design and kernels, such as "ring/burst"; NULL without experts */
  const char* shared_name; /* the shared expert's, or NULL */
  const char* unmet;       /* NULL, or why the kernels that the tuning or its table names do not run */
  int64_t chunk_tokens;    /* taken at once. The names are for the first chunk. */
  size_t workspace_bytes;  /* that the call uses */
} wd_plan;

WD_API const char* wd_version(void);

/* What went wrong in this thread's last failed call. Valid until its next one. */
WD_API const char* wd_last_error(void);

/* 0 without a driver, a GPU or the CUDA back end. */
WD_API int32_t wd_cuda_device_count(void);

/* WD_OK if that count is not 0. Otherwise wd_last_error says why, and the status is WD_UNSUPPORTED where there is
 * nothing to use, or WD_DEVICE_ERROR for a driver that cannot be used, such as one that is too old for this build. */
WD_API wd_status wd_check_cuda(void);

/* NULL past the last format. */
WD_API const char* wd_format_name(int32_t format);
WD_API wd_status wd_format_from_name(const char* name, int32_t* format);

/* Puts a file's tuning table ahead of the built-in one, in place of any loaded before, for all threads. NULL leaves
 * only the built-in one. A file named in WD_TUNING_TABLE is loaded with the library; if it is bad, CUDA calls fail. */
WD_API wd_status wd_load_tuning_table(const char* path);

/* For any of the three calls below with up to `tokens` tokens, on any device and kernel. It stops growing at 8,192
 * tokens or 960 MiB. The size for 64 tokens is the least that a larger batch needs: the call cuts it into chunks that
 * fit, which changes no bit, but reads the experts once for each. Only sizes are read, so data pointers and
 * projections may be NULL. For wd_experts_forward or wd_route, pass a block that holds only those. */
WD_API wd_status wd_workspace_bytes(const wd_block* block, int64_t tokens, int32_t top_k, size_t* bytes);

/* What wd_block_forward would do with that many tokens, from 1. A context with no workspace_bytes stands for one with
 * all that wd_workspace_bytes asks for. Nothing is launched. */
WD_API wd_status wd_plan_block(const wd_context* context, const wd_block* block, int64_t tokens, int32_t top_k,
                               wd_plan* plan);

/* On CUDA these three only enqueue kernels: they never allocate or synchronise, and may be captured in a graph. */

/* y[t] = sum over j of routing_weights[t,j] * expert[ids[t,j]](x[t]) */
WD_API wd_status wd_experts_forward(const wd_context* context, const wd_experts* experts, const wd_batch* batch);

/* Fills ids and routing_weights from x or logits. Ties go to the lowest id; a token's ids are always distinct. A NaN
 * logit ranks last, and makes all of its token's weights NaN. */
WD_API wd_status wd_route(const wd_context* context, const wd_router* router, const wd_batch* batch);

/* Router, routed experts and shared expert. */
WD_API wd_status wd_block_forward(const wd_context* context, const wd_block* block, const wd_batch* batch);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*,performance-enum-size) */

#endif /* WARPDECODE_WARPDECODE_H_ */
