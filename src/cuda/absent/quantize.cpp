#include "cuda/weights/quantize.h"

#include "cuda/absent/refuse.h"

namespace wd::cuda {

void quantize(const wd_context& /*context*/, const QuantizeJob& /*job*/) { refuse(); }
void dequantize(const wd_context& /*context*/, const QuantizeJob& /*job*/) { refuse(); }

}  // namespace wd::cuda
