#include <math.h>
#include <warpforge.h>

extern "C" void run(const wf_call* call) {
  const int64_t rows = call->inputs[0].shape[0], width = call->inputs[0].shape[1];
  const float* weight = (const float*)call->inputs[1].data;
  for (int64_t row = 0; row < rows; ++row) {
    const float* x = (const float*)call->inputs[0].data + row * width;
    float* y = (float*)call->outputs[0].data + row * width;
    float squares = 0;
    for (int64_t i = 0; i < width; ++i) squares += x[i] * x[i];
    const float factor = call->inputs[2].scalar / sqrtf(squares / width + 1e-6f);
    for (int64_t i = 0; i < width; ++i) y[i] = x[i] * factor * weight[i];
  }
}
