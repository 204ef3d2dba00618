#include "cpu/portable.h"

#include "format/formats.h"

namespace wd::cpu {
namespace {

template <class Codec>
void multiply(const Tile& tile, Dots& dots) {
  for (size_t input = 0; input < tile.inputs.size(); ++input) dots[input].fill(0);
  add_columns<Codec>(tile, {0, tile.matrix.columns}, dots);
}

template <class Codec>
void dequantize_row(const QuantizeJob& job, int dense_expert, int row) {
  dequantize_columns<Codec>(job, dense_expert, row, {0, job.matrix.columns});
}

}  // namespace

Kernels portable_kernels(wd_format format) {
  Kernels kernels{};
  with_codec(format, [&]<class Codec>(Codec) { kernels = {multiply<Codec>, dequantize_row<Codec>}; });
  return kernels;
}

}  // namespace wd::cpu
