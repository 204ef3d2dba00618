#include "cuda/runtime/tensor_map.h"

#include <array>

#include "base/error.h"
#include "cuda/runtime/driver.h"

namespace wd::cuda {

CUtensorMap map_weights(const Matrix& matrix, int experts, int bits, int box_rows, bool whole_lines) {
  static const auto encode = driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled", 12000);
  if (encode == nullptr) fail(ErrorKind::kDevice, "the CUDA driver has no cuTensorMapEncodeTiled");
  const auto wide = [](int64_t value) { return static_cast<cuuint64_t>(value); };
  const std::array sizes{wide(matrix.columns * bits / 8), wide(matrix.rows), wide(experts)};
  const std::array strides{wide(matrix.weights.row_stride), wide(matrix.weights.expert_stride)};
  const std::array<cuuint32_t, 3> box{kTensorMapBoxBytes, static_cast<cuuint32_t>(box_rows), 1};
  const std::array<cuuint32_t, 3> steps{1, 1, 1};
  const auto promotion = whole_lines ? CU_TENSOR_MAP_L2_PROMOTION_L2_128B : CU_TENSOR_MAP_L2_PROMOTION_NONE;
  CUtensorMap map{};
  const CUresult status = encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 3, const_cast<uint8_t*>(matrix.weights.data),
                                 sizes.data(), strides.data(), box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
                                 CU_TENSOR_MAP_SWIZZLE_128B, promotion, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) fail(ErrorKind::kDevice, "CUDA failed while mapping the weights: error {}", int{status});
  return map;
}

}  // namespace wd::cuda
