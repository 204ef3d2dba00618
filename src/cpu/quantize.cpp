#include "cpu/quantize.h"

#include "cpu/for_each_row.h"
#include "cpu/kernels.h"
#include "format/formats.h"

namespace wd::cpu {
namespace {

template <class Codec>
void quantize_as(const wd_context& context, const QuantizeJob& job) {
  if (job.matrix.global_scales.data != nullptr) {
    for_each_row(context, job, 1,
                 [&](int expert, int /*row*/) { quantize_global_scale<Codec, SoloTeam>(job, expert); });
  }
  if constexpr (Codec::kScaled) {
    const ScaleTasks<Codec> tasks(job.matrix);
    for_each_row(context, job, tasks.rows(), [&](int expert, int row) {
      for (int block = 0; block < tasks.block_columns; ++block)
        quantize_scales<Codec, SoloTeam>(job, expert, row, block);
    });
  }
  for_each_row(context, job, job.matrix.rows, [&](int expert, int row) {
    for (int column = 0; column < job.matrix.columns; column += kOctet) quantize_octet<Codec>(job, expert, row, column);
  });
}

}  // namespace

void quantize(const wd_context& context, const QuantizeJob& job) {
  with_checkpoint_codec(job.format, [&]<class Codec>(Codec) { quantize_as<Codec>(context, job); });
}

void dequantize(const wd_context& context, const QuantizeJob& job) {
  const Kernels kernels = choose_kernels(uses_simd(context), job.format);
  for_each_row(context, job, job.matrix.rows, [&](int expert, int row) { kernels.dequantize_row(job, expert, row); });
}

}  // namespace wd::cpu
