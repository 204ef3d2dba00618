#pragma once

#include <cuda_runtime_api.h>
#include <warpdecode/warpdecode.h>

#include "cuda/gpu_facts.h"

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

  // What the kernel was compiled for: 80 for the portable code, even when it runs on a newer card.
  template <class... Parameters>
  [[nodiscard]] int code_version(void (*kernel)(Parameters...)) const {
    return code_version(reinterpret_cast<const void*>(kernel));
  }

  // The next kernel does not start until those before it have ended.
  void wait_in_full() { overlap_ = false; }

  // Returns false, having launched nothing, only where the driver has no room for a cooperative grid.
  template <class... Parameters>
  bool launch(void (*kernel)(Parameters...), const Grid& grid, Parameters... arguments) {
    void* pointers[] = {&arguments...};
    return enqueue(reinterpret_cast<const void*>(kernel), grid, pointers);
  }

 private:
  [[nodiscard]] int code_version(const void* kernel) const;
  bool enqueue(const void* kernel, const Grid& grid, void** arguments);

  cudaStream_t stream_;
  bool overlap_;
  int device_;
  GpuFacts gpu_{};
};

}  // namespace wd::cuda
