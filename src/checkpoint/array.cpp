#include "checkpoint/array.h"

#include <new>
#include <utility>

namespace wd::checkpoint {
namespace {

constexpr std::align_val_t kAlignment{64};

}  // namespace

Array::Array(std::string name, Dtype dtype, Shape shape)
    : name_(std::move(name)),
      dtype_(dtype),
      shape_(std::move(shape)),
      data_(static_cast<uint8_t*>(::operator new(bytes(), kAlignment))) {}

void Array::Free::operator()(uint8_t* data) const { ::operator delete(data, kAlignment); }

wd_dtype public_dtype(Dtype dtype) {
  switch (dtype) {
    case Dtype::kBF16:
      return WD_BF16;
    case Dtype::kF16:
      return WD_F16;
    case Dtype::kF32:
      return WD_F32;
    case Dtype::kE4M3:
      return WD_E4M3;
    case Dtype::kE8M0:
      return WD_E8M0;
    case Dtype::kI32:
      return WD_I32;
    case Dtype::kI64:
      return WD_I64;
    default:
      return WD_DTYPE_DEFAULT;
  }
}

}  // namespace wd::checkpoint
