#include "cuda/runtime/graph_place.h"

#include <algorithm>

#include "base/error.h"
#include "cuda/runtime/driver.h"

namespace wd::cuda {

// Both functions are taken as they were in CUDA 12.0. That query refuses a place whose edges are not plain.
std::optional<GraphPlace> GraphPlace::of(void* stream) {
  using Query = CUresult(CUstream, CUstreamCaptureStatus*, cuuint64_t*, CUgraph*, const CUgraphNode**, size_t*);
  static const auto query = driver_function<Query>("cuStreamGetCaptureInfo", 12000);
  GraphPlace place;
  place.stream_ = static_cast<CUstream>(stream);
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  const CUgraphNode* nodes = nullptr;
  if (query == nullptr || query(place.stream_, &status, nullptr, nullptr, &nodes, &place.count_) != CUDA_SUCCESS ||
      status != CU_STREAM_CAPTURE_STATUS_ACTIVE || place.count_ > place.nodes_.size())
    return std::nullopt;
  std::copy_n(nodes, place.count_, place.nodes_.begin());
  return place;
}

GraphPlace GraphPlace::latest() const {
  if (const std::optional<GraphPlace> place = of(stream_)) return *place;
  fail(ErrorKind::kDevice, "CUDA failed while branching a graph: the capture has ended");
}

void GraphPlace::go_back() const { update(CU_STREAM_SET_CAPTURE_DEPENDENCIES); }
void GraphPlace::join() const { update(CU_STREAM_ADD_CAPTURE_DEPENDENCIES); }

void GraphPlace::update(unsigned how) const {
  using Update = CUresult(CUstream, const CUgraphNode*, size_t, unsigned);
  static const auto change = driver_function<Update>("cuStreamUpdateCaptureDependencies", 12000);
  const CUresult status = change(stream_, nodes_.data(), count_, how);
  if (status != CUDA_SUCCESS) fail(ErrorKind::kDevice, "CUDA failed while branching a graph: error {}", int{status});
}

}  // namespace wd::cuda
