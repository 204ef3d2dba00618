/* Turning BF16 weights into any format, and back. The conventions of warpdecode.h apply. */
#ifndef WARPDECODE_QUANTIZE_H_
#define WARPDECODE_QUANTIZE_H_

/* NOLINTBEGIN(modernize-*,performance-enum-size): this header is C. */
#include <warpdecode/warpdecode.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The K of packed BF16 is a multiple of the first, and at most the second. */
enum { WD_PACKED_STEP = 32, WD_MAX_PACKED_COLUMNS = 65535 };

/* What a wd_projection holds: [E,N,K] weights in one format. */
typedef struct wd_matrices {
  size_t size;
  int32_t num_experts; /* E, 1 to WD_MAX_EXPERTS */
  int32_t rows;        /* N, 1 to WD_MAX_WIDTH */
  int32_t columns;     /* K, a multiple of 8 */
  int32_t format;      /* wd_format */
  int32_t group_size;  /* as in wd_experts */
  int32_t is_down;     /* nonzero: the projection's shard_offset counts columns, not rows */
} wd_matrices;

/* BF16 [E,N,K] with dense rows. Address and strides are multiples of 2; multiples of 16 are faster. */
typedef struct wd_dense {
  size_t size;
  void* data;
  int64_t expert_stride;
  int64_t row_stride;
} wd_dense;

/* The densely packed tensors of an unsharded projection. A tensor that the format lacks has 0 bytes. */
typedef struct wd_layout {
  size_t size;
  int64_t weight_bytes; /* bytes [E, N, weight_row_bytes] */
  int64_t weight_row_bytes;
  int64_t scale_bytes; /* scale_dtype [E, scale_rows, scale_columns] */
  int64_t scale_rows;
  int64_t scale_columns;
  int64_t zero_point_bytes; /* 32-bit words [E, zero_point_rows, scale_columns] */
  int64_t zero_point_rows;
  int64_t global_scale_bytes; /* F32 [E] */
  int32_t scale_dtype;
  /* Nonzero when the format suits the shape: K is a whole number of scale blocks. This library also takes a last block
   * that is cut short, but most other engines do not. */
  int32_t whole_blocks;
  int64_t exception_bytes; /* 8-byte records [E,N]; wd_measure_packing sizes their list */
} wd_layout;

/* What packing some BF16 weights comes to. */
typedef struct wd_packing {
  size_t size;
  int64_t exceptions; /* weights that have no 12-bit code */
  int64_t exception_list_bytes;
  int64_t packed_bytes;        /* of all four tensors */
  int32_t most_row_exceptions; /* in any one row */
  int32_t gains;               /* nonzero when packing pays, for each matrix and over all E; otherwise keep BF16 */
} wd_packing;

/* Fills `layout`, whose size is set. `scale_dtype` is as in wd_projection: 0 for the format's default. */
WD_API wd_status wd_quantized_layout(const wd_matrices* matrices, int32_t scale_dtype, wd_layout* layout);

/* The two calls below run on the context's device and give the same bits on each. They need no workspace. On CUDA they
 * only enqueue kernels on the context's stream. Source and target must not overlap. */

/* Writes the weights, scales, zero points and global scales that `target` points at, and leaves its bias alone. NVFP4
 * needs global scales; other formats set any that are given to 1. A weight that is not finite makes its scale NaN. */
WD_API wd_status wd_quantize(const wd_context* context, const wd_matrices* matrices, const wd_dense* source,
                             const wd_projection* target);

/* Writes experts [first_expert, first_expert + count) of `source`, global scales included, to experts [0, count) of
 * `target`. Each weight is worked out in FP32 and rounded to nearest. */
WD_API wd_status wd_dequantize(const wd_context* context, const wd_matrices* matrices, const wd_projection* source,
                               int32_t first_expert, int32_t count, const wd_dense* target);

/* Packed BF16 is made by the two calls below, and wd_dequantize gives back every bit. The size depends on the weights,
 * so on CUDA they allocate 8 bytes a row, wait for the context's stream, and cannot be captured in a graph. */

/* Fills `packing`, whose size is set. */
WD_API wd_status wd_measure_packing(const wd_context* context, const wd_matrices* matrices, const wd_dense* source,
                                    wd_packing* packing);

/* Writes the weights, scales, exceptions and exception list that `target` points at, the same bits on each device.
 * Fails, and writes nothing, if the list is smaller than wd_measure_packing asked for. */
WD_API wd_status wd_pack(const wd_context* context, const wd_matrices* matrices, const wd_dense* source,
                         const wd_projection* target);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*,performance-enum-size) */

#endif /* WARPDECODE_QUANTIZE_H_ */
