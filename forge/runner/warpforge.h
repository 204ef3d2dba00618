/* The plain C entry point of a candidate, the same for the CPU (.cpp) and for CUDA (.cu):
 *
 *   #include <warpforge.h>
 *   extern "C" void run(const wf_call* call) {
 *     const float* x = (const float*)call->inputs[0].data;
 *     float* y = (float*)call->outputs[0].data;
 *     for (int64_t i = 0; i < call->outputs[0].elements; ++i) y[i] = 2 * x[i];
 *   }
 *
 * Tensors come in the definition's order, contiguous, row-major and aligned to 256 bytes. Their addresses and values
 * change with every call. Write every output element, and leave the inputs as they are.
 */
#ifndef WARPFORGE_H
#define WARPFORGE_H

/* NOLINTBEGIN: this is C. */
#include <stddef.h>
#include <stdint.h>

enum { WF_MAX_RANK = 12 };

typedef enum wf_dtype {
  WF_FLOAT64,
  WF_FLOAT32,
  WF_FLOAT16,
  WF_BFLOAT16,
  WF_FLOAT8_E4M3FN,
  WF_FLOAT8_E5M2,
  WF_FLOAT4_E2M1,
  WF_FLOAT4_E2M1FN_X2,
  WF_INT64,
  WF_INT32,
  WF_INT16,
  WF_INT8,
  WF_BOOL,
  WF_UINT8
} wf_dtype;

typedef struct wf_tensor {
  size_t size;      /* of this struct */
  void* data;       /* device memory under CUDA; NULL for a scalar input */
  double scalar;    /* the value of a scalar input ("shape": null) */
  int64_t elements; /* the product of the shape */
  int32_t dtype;    /* a wf_dtype */
  int32_t rank;
  int64_t shape[WF_MAX_RANK];
} wf_tensor;

typedef struct wf_call {
  size_t size; /* of this struct */
  const wf_tensor* inputs;
  const wf_tensor* outputs;
  int32_t input_count;
  int32_t output_count;
  void* stream; /* under CUDA, the cudaStream_t to launch on; there is no need to synchronise */
} wf_call;
/* NOLINTEND */

#endif
