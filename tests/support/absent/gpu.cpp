#include "support/gpu.h"

#include "cuda/absent/refuse.h"

namespace wd::test {

Pages map_gpu_pages(size_t /*bytes*/) { cuda::refuse(); }
void fill_gpu(void* /*address*/, uint8_t /*value*/, size_t /*bytes*/) { cuda::refuse(); }
void wait_for_gpu(void* /*stream*/, const std::string& /*work*/) { cuda::refuse(); }

}  // namespace wd::test
