#include "cuda/runtime/device.h"

#include "cuda/absent/refuse.h"

namespace wd::cuda {

int device_count() { return 0; }
void require_device() { refuse(); }
PlanSummary plan_block(const wd_context& /*context*/, const Block& /*block*/, int64_t /*tokens*/, int /*top_k*/) {
  refuse();
}
std::string device_name() { refuse(); }
void run_block(const wd_context& /*context*/, const Block& /*block*/, const Batch& /*batch*/) { refuse(); }
void FreeOnDevice::operator()(uint8_t* /*data*/) const {}
DeviceMemory allocate(size_t /*bytes*/) { refuse(); }
void copy(void* /*to*/, const void* /*from*/, size_t /*bytes*/) { refuse(); }

}  // namespace wd::cuda
