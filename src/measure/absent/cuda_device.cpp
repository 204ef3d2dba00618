#include "base/error.h"
#include "measure/device.h"

namespace wd::measure {

std::unique_ptr<Device> open_cuda() { fail(ErrorKind::kUnsupported, "this program was built without CUDA"); }

}  // namespace wd::measure
