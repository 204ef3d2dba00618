#include "forge/runner/backend.h"

#include <stdexcept>

namespace wd::forge {

constexpr const char* kNoCuda = "this warpforge was built without the CUDA toolkit";

std::unique_ptr<Backend> make_cuda_backend() { throw std::runtime_error(kNoCuda); }
std::unique_ptr<Recorder> make_recorder() { throw std::runtime_error(kNoCuda); }
std::unique_ptr<Replay> make_replay(std::string_view /*recording*/) { throw std::runtime_error(kNoCuda); }
double longest_preemption(double /*seconds*/) { throw std::runtime_error(kNoCuda); }
std::string read_counters(const std::function<void()>& /*reset*/, const std::function<void()>& /*launch*/) {
  throw std::runtime_error(kNoCuda);
}
std::string describe_gpu() { throw std::runtime_error(kNoCuda); }
int gpu_clock_mhz() { return 0; }

}  // namespace wd::forge
