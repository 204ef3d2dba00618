#pragma once

#include <warpdecode/warpdecode.h>

#include "format/quantize.h"

namespace wd::cuda {

void quantize(const wd_context& context, const QuantizeJob& job);
void dequantize(const wd_context& context, const QuantizeJob& job);

}  // namespace wd::cuda
