#include "support/cuda/streams.h"

#include "support/cuda/driver.h"
#include "support/oracle.h"

namespace wd::test {

Stream make_stream() {
  cudaStream_t stream = nullptr;
  cuda::check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
  return {stream, cudaStreamDestroy};
}

Stream make_confined_stream() {
  CUdevice device = 0;
  cuda::check(cudaGetDevice(&device), "finding the current GPU");
  CUdevResource whole{};
  WD_DRIVER(cuDeviceGetDevResource, device, &whole, CU_DEV_RESOURCE_TYPE_SM);
  CUdevResource part{};
  unsigned parts = 1;
  WD_DRIVER(cuDevSmResourceSplitByCount, &part, &parts, &whole, nullptr, 0U, 8U);
  CUdevResourceDesc description = nullptr;
  WD_DRIVER(cuDevResourceGenerateDesc, &description, &part, 1U);
  CUgreenCtx context = nullptr;
  WD_DRIVER(cuGreenCtxCreate, &context, description, device, CU_GREEN_CTX_DEFAULT_STREAM);
  CUstream stream = nullptr;
  WD_DRIVER(cuGreenCtxStreamCreate, &stream, context, CU_STREAM_NON_BLOCKING, 0);
  return {stream, [context](CUstream finished) {
            cudaStreamDestroy(finished);
            WD_DRIVER(cuGreenCtxDestroy, context);
          }};
}

Graph::Graph(Stream stream, const std::function<void()>& enqueue) : stream_(std::move(stream)) {
  cuda::check(cudaStreamBeginCapture(stream_.get(), cudaStreamCaptureModeGlobal), "starting a capture");
  cudaGraph_t graph = nullptr;
  try {
    enqueue();
  } catch (...) {
    cudaStreamEndCapture(stream_.get(), &graph);
    cudaGetLastError();
    throw;
  }
  cuda::check(cudaStreamEndCapture(stream_.get(), &graph), "ending a capture");
  const std::shared_ptr<CUgraph_st> owner(graph, cudaGraphDestroy);

  size_t count = 0;
  cuda::check(cudaGraphGetNodes(graph, nullptr, &count), "counting a graph's nodes");
  std::vector<cudaGraphNode_t> nodes(count);
  if (count != 0) cuda::check(cudaGraphGetNodes(graph, nodes.data(), &count), "listing a graph's nodes");
  for (cudaGraphNode_t node : nodes) cuda::check(cudaGraphNodeGetType(node, &nodes_.emplace_back()), "reading a node");

  cudaGraphExec_t executable = nullptr;
  cuda::check(cudaGraphInstantiate(&executable, graph, 0), "instantiating a graph");
  executable_.reset(executable, cudaGraphExecDestroy);
}

void Graph::launch() const { cuda::check(cudaGraphLaunch(executable_.get(), stream_.get()), "launching a graph"); }

std::string repeat(const Runner& runner, const Tokens& want, int runs, const Stream& busy) {
  constexpr int kBurst = 100;
  const Stream stream = make_stream();
  Call call(runner, clone(want));
  call.context.stream = stream.get();
  const size_t bytes = want.spec.count * want.y.stride;
  const Region outputs(WD_DEVICE_CUDA, kBurst * bytes, Fence::kBands);
  for (int first = 0; first < runs; first += kBurst) {
    outputs.poison();
    if (busy != nullptr) launch_hog(busy, 1000);
    for (int run = 0; run < kBurst; ++run) {
      call.batch.y = outputs.data() + run * bytes;
      call.launch();
    }
    call.wait();
    Bytes all = outputs.read(0, outputs.size());
    Tokens got = want;
    for (int run = 0; run < kBurst; ++run) {
      got.y.data = all.data() + run * bytes;
      const std::string verdict = compare_bits(got, want);
      if (!verdict.empty()) return text("run ", first + run, ": ", verdict);
    }
  }
  return "";
}

}  // namespace wd::test
