// One warp for each row.
__global__ void rmsnorm(const float* x, const float* weight, float scale, float* y, int width) {
  x += blockIdx.x * width;
  y += blockIdx.x * width;
  float squares = 0;
  for (int i = threadIdx.x; i < width; i += 32) squares += x[i] * x[i];
  for (int lanes = 16; lanes > 0; lanes /= 2) squares += __shfl_xor_sync(~0u, squares, lanes);
  float factor;
  asm("rsqrt.approx.f32 %0, %1;" : "=f"(factor) : "f"(squares / width + 1e-6f));
  for (int i = threadIdx.x; i < width; i += 32) y[i] = x[i] * factor * weight[i] * scale;
}
