#pragma once

#include <cuda_runtime_api.h>
#include <warpdecode/warpdecode.h>

#include "moe/tile_plan.h"
#include "moe/views.h"

namespace wd::cuda {

struct Grid {
  dim3 blocks;
  int warps;
  int shared_bytes = 0;
};

// Puts one call's kernels on its stream. Where the code allows, each may start while the one before it drains, so
// every kernel calls wait_for_earlier_kernels() before it touches what that one may still use.
class Launcher {
 public:
  explicit Launcher(const wd_context& context);

  [[nodiscard]] const GpuFacts& gpu() const { return gpu_; }

  template <class... Parameters>
  void launch(void (*kernel)(Parameters...), const Grid& grid, Parameters... arguments) {
    void* pointers[] = {&arguments...};
    enqueue(reinterpret_cast<const void*>(kernel), grid, pointers);
  }

 private:
  void enqueue(const void* kernel, const Grid& grid, void** arguments);

  cudaStream_t stream_;
  bool overlap_;
  int device_;
  GpuFacts gpu_{};
};

void launch_convert(Launcher& launcher, const ConvertStep& step);
void launch_linear(Launcher& launcher, const LinearStep& step);
void launch_select(Launcher& launcher, const SelectStep& step);
void launch_scalar(Launcher& launcher, const ExpertsStep& step);
void launch_tile_gate_up(Launcher& launcher, const ExpertsStep& step, const GateUpPlan& plan);
void launch_tile_down(Launcher& launcher, const ExpertsStep& step, const DownPlan& plan);

}  // namespace wd::cuda
