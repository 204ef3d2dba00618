#include "cuda/runtime/tensor_map.h"

#include <array>

#include "base/error.h"
#include "cuda/runtime/driver.h"
#include "format/formats.h"

namespace wd::cuda {
namespace {

CUtensorMap map_of(const Experts& experts, const RingPhase& phase, int half) {
  const Matrix& matrix = phase.halves[half];
  static const auto encode = driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled", 12000);
  if (encode == nullptr) fail(ErrorKind::kDevice, "the CUDA driver has no cuTensorMapEncodeTiled");
  const auto wide = [](int64_t value) { return static_cast<cuuint64_t>(value); };
  const std::array sizes{wide(matrix.columns * format_info(experts.format).bits / 8), wide(matrix.rows),
                         wide(experts.count)};
  const std::array strides{wide(matrix.weights.row_stride), wide(matrix.weights.expert_stride)};
  const std::array<cuuint32_t, 3> box{kBoxBytes, static_cast<cuuint32_t>(phase.strip_rows), 1};
  const std::array<cuuint32_t, 3> steps{1, 1, 1};
  // Where boxes straddle lines, reading whole ones makes fewer trips to memory.
  const auto promotion = phase.shares_sectors ? CU_TENSOR_MAP_L2_PROMOTION_L2_128B : CU_TENSOR_MAP_L2_PROMOTION_NONE;
  CUtensorMap map{};
  const CUresult status = encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 3, const_cast<uint8_t*>(matrix.weights.data),
                                 sizes.data(), strides.data(), box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
                                 CU_TENSOR_MAP_SWIZZLE_128B, promotion, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) fail(ErrorKind::kDevice, "CUDA failed while mapping the weights: error {}", int{status});
  return map;
}

}  // namespace

WeightMaps map_weights(const Experts& experts, const RingPlan& plan) {
  const auto& [gate_up, down] = plan.phases;
  return {{map_of(experts, gate_up, 0), map_of(experts, gate_up, 1), map_of(experts, down, 0)}};
}

}  // namespace wd::cuda
