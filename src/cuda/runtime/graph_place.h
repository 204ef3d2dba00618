// A stream that is being captured can go back to an earlier place in its graph, so its kernels can run side by side.
#pragma once

#include <cuda.h>

#include <array>
#include <cstddef>
#include <optional>

namespace wd::cuda {

// The nodes that a stream's next kernel would follow.
class GraphPlace {
 public:
  // Empty unless the stream is being captured, and follows only a few nodes.
  static std::optional<GraphPlace> of(void* stream);

  // Where the same stream is now.
  [[nodiscard]] GraphPlace latest() const;

  // The stream's next kernel follows these nodes alone, or as well as those that it would.
  void go_back() const;
  void join() const;

 private:
  void update(unsigned how) const;

  CUstream stream_ = nullptr;
  std::array<CUgraphNode, 8> nodes_{};
  size_t count_ = 0;
};

}  // namespace wd::cuda
