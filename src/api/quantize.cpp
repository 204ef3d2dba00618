#include <warpdecode/quantize.h>

#include "api/context.h"
#include "api/matrices.h"
#include "api/status.h"
#include "base/error.h"
#include "cpu/pack.h"
#include "cpu/quantize.h"
#include "cuda/weights/pack.h"
#include "cuda/weights/quantize.h"

wd_status wd_quantized_layout(const wd_matrices* matrices, int32_t scale_dtype, wd_layout* layout) {
  return wd::guarded(
      [&] { wd::write_sized(layout, wd::layout_of(wd::checked_matrices(matrices), scale_dtype), "layout"); });
}

wd_status wd_quantize(const wd_context* context, const wd_matrices* matrices, const wd_dense* source,
                      const wd_projection* target) {
  return wd::guarded([&] {
    const wd_context where = wd::checked_context(context);
    const wd_matrices shape = wd::checked_matrices(matrices);
    wd::require(shape.format != WD_FORMAT_BF16_PACKED, "matrices.format is {}, which wd_pack makes",
                wd_format_name(shape.format));
    wd::QuantizeJob job = wd::job_for(shape, target, "target");
    job.dense = wd::checked_dense(source, shape, "source");
    wd::require(!job.needs_global_scale || job.matrix.global_scales.data != nullptr,
                "target.global_scales is null, but {} needs them", wd_format_name(shape.format));
    (where.device == WD_DEVICE_CUDA ? wd::cuda::quantize : wd::cpu::quantize)(where, job);
  });
}

wd_status wd_dequantize(const wd_context* context, const wd_matrices* matrices, const wd_projection* source,
                        int32_t first_expert, int32_t count, const wd_dense* target) {
  return wd::guarded([&] {
    const wd_context where = wd::checked_context(context);
    const wd_matrices shape = wd::checked_matrices(matrices);
    wd::require(first_expert >= 0 && count >= 0 && count <= shape.num_experts - first_expert,
                "first_expert is {} and count is {}, but there are {} experts", first_expert, count, shape.num_experts);
    if (count == 0) return;
    wd::QuantizeJob job = wd::job_for(shape, source, "source");
    job.first_expert = first_expert;
    job.experts = count;
    job.dense = wd::checked_dense(target, shape, "target");
    if (job.format == WD_FORMAT_BF16_PACKED) {
      (where.device == WD_DEVICE_CUDA ? wd::cuda::unpack : wd::cpu::unpack)(where, job);
    } else {
      (where.device == WD_DEVICE_CUDA ? wd::cuda::dequantize : wd::cpu::dequantize)(where, job);
    }
  });
}
