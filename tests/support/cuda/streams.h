// Streams, graphs, and kernels that stand in for the rest of a serving engine.
#pragma once

#include <cuda_runtime_api.h>

#include <functional>
#include <memory>
#include <vector>

#include "support/runner.h"

namespace wd::test {

using Stream = std::shared_ptr<CUstream_st>;

// Does not synchronise with the default stream.
Stream make_stream();

// Runs its kernels in a green context of eight multiprocessors.
Stream make_confined_stream();

// What `enqueue` puts on the stream. Captured in the global mode, where allocating or synchronising is an error.
class Graph {
 public:
  Graph(Stream stream, const std::function<void()>& enqueue);

  void launch() const;
  [[nodiscard]] const std::vector<cudaGraphNodeType>& nodes() const { return nodes_; }

 private:
  Stream stream_;
  std::vector<cudaGraphNodeType> nodes_;
  std::shared_ptr<CUgraphExec_st> executable_;
};

// Holds most of the threads of most multiprocessors for a while, as a large GEMM would.
void launch_hog(const Stream& stream, int microseconds);

// Lets the next kernel start at once, stalls, and only then copies each region of `from` to its place in `to`.
void launch_late_copy(const Stream& stream, const std::vector<Region>& to, const std::vector<Region>& from);

// Makes the call many times with no wait in between, each run to an output of its own. All must have `want`'s bits.
// Any `busy` stream is kept so meanwhile. Returns a verdict, as the comparisons do.
std::string repeat(const Runner& runner, const Tokens& want, int runs, const Stream& busy = nullptr);

}  // namespace wd::test
