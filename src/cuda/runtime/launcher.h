#pragma once

#include <cuda_runtime_api.h>
#include <warpdecode/warpdecode.h>

#include "cuda/experts/ring/burst_plan.h"
#include "cuda/experts/ring/plan.h"
#include "cuda/experts/tile/plan.h"
#include "ops/moe/views.h"

namespace wd::cuda {

struct Grid {
  dim3 blocks;
  int warps;
  int shared_bytes = 0;
  // Blocks of two kernels can share a multiprocessor only if it need not divide its L1 anew. The same for every launch.
  bool takes_all_shared_memory = false;
  bool cooperative = false;  // all blocks run at once
  int shared_percent = -1;   // of L1, where less than all is wanted; -1 leaves it to the driver
};

// Puts one call's kernels on its stream. Where the code allows, each may start while the one before it drains, so
// every kernel calls wait_for_earlier_kernels() before it touches what that one may still use.
class Launcher {
 public:
  explicit Launcher(const wd_context& context);

  [[nodiscard]] const GpuFacts& gpu() const { return gpu_; }

  // False where the stream has only some of the card's multiprocessors.
  [[nodiscard]] bool may_cooperate() const;

  // False for the portable code, even when it runs on a newer card.
  template <class... Parameters>
  [[nodiscard]] bool has_sm90_code(void (*kernel)(Parameters...)) const {
    return has_sm90_code(reinterpret_cast<const void*>(kernel));
  }

  template <class... Parameters>
  void launch(void (*kernel)(Parameters...), const Grid& grid, Parameters... arguments) {
    void* pointers[] = {&arguments...};
    enqueue(reinterpret_cast<const void*>(kernel), grid, pointers);
  }

 private:
  [[nodiscard]] bool has_sm90_code(const void* kernel) const;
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

bool has_ring_kernel(const Launcher& launcher);
void launch_ring(Launcher& launcher, const ExpertsStep& step, RingPlan plan);
void launch_burst(Launcher& launcher, const ExpertsStep& step, const BurstPlans& plans);

// Where the activation has no gate, these take a step whose gate matrix is its up matrix.
void launch_gate_up(Launcher& launcher, const ExpertsStep& step, const GateUpPlan& plan);
void launch_gate_up(Launcher& launcher, const ExpertsStep& step, const DirectPlan& plan);
void launch_down(Launcher& launcher, const ExpertsStep& step, const DownPlan& plan);
void launch_down(Launcher& launcher, const ExpertsStep& step, const DirectPlan& plan);

}  // namespace wd::cuda
