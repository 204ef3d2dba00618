#include "forge/judge/arena.h"

#include <numeric>
#include <random>

#include "base/numbers.h"

namespace wd::forge {
namespace {

constexpr std::int64_t kShifts = 64;

std::int64_t slot_bytes(const Tensor& tensor) {
  return kGuardBytes + kShifts * kTensorAlignment + round_up(tensor.bytes(), kTensorAlignment);
}

}  // namespace

std::int64_t Tensor::elements() const {
  return std::accumulate(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies<>());
}

std::int64_t arena_bytes(const std::vector<Tensor>& tensors) {
  return std::transform_reduce(tensors.begin(), tensors.end(), kGuardBytes, std::plus<>(), slot_bytes);
}

Placement place(const std::vector<Tensor>& tensors, std::uint64_t seed) {
  std::mt19937_64 random(seed);
  Placement placement;
  std::int64_t slot = 0;
  std::int64_t end = 0;
  for (const Tensor& tensor : tensors) {
    const std::int64_t start = slot + kGuardBytes + static_cast<std::int64_t>(random() % kShifts) * kTensorAlignment;
    placement.guards.push_back({end, start - end});
    placement.tensors.push_back({start, tensor.bytes()});
    end = start + tensor.bytes();
    slot += slot_bytes(tensor);
  }
  placement.guards.push_back({end, arena_bytes(tensors) - end});
  // Small and finite as any float type, so that a masked read past the end does no harm.
  placement.guard_byte = 1 + static_cast<int>(random() % 0x3f);
  return placement;
}

// All ones would be -1, a likely value of an integer.
int poison_byte(DType dtype) { return is_float(dtype) ? 0xff : 0xa5; }

std::uint64_t secret() {
  thread_local std::random_device entropy("/dev/urandom");
  return (std::uint64_t{entropy()} << 32) | entropy();
}

}  // namespace wd::forge
