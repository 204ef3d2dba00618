// A CPU call's outputs, as the supervisor sees them.
#pragma once

#include <sys/types.h>

#include <random>
#include <string>
#include <vector>

#include "forge/runner/backend.h"
#include "forge/runner/protocol.h"

namespace wd::forge {

class Outputs {
 public:
  // Takes in a kPrepare request, and chooses a few secret bytes of each output to watch.
  void expect(const Request& request, std::string_view tensors, int arena_fd);
  // The outputs are to be fetched from the addresses that this process lists at `results`.
  void expect_from(pid_t runner, std::uint64_t results);

  // Reads the watched bytes, which is quick enough to do as the timer stops.
  void glimpse();
  // Copies returned outputs into the arena. The runner stays stopped, or it could finish them meanwhile.
  bool fetch();
  // Whether the arena differs from the glimpse, as it does if work went on after the timer had stopped.
  [[nodiscard]] bool have_changed() const;

 private:
  struct Watched {
    std::size_t output;
    std::size_t offset;
    char seen;
  };

  [[nodiscard]] char* in_arena(std::size_t output) const;
  bool read_runner(void* to, std::size_t bytes, std::uint64_t address) const;

  std::unique_ptr<Backend> memory_ = make_cpu_backend();
  char* arena_ = nullptr;
  std::vector<wf_tensor> outputs_;
  std::vector<Watched> watched_;
  std::mt19937_64 random_{std::random_device()()};
  Descriptor runner_memory_;
  std::uint64_t results_ = 0;
  std::vector<std::uint64_t> returned_;  // empty where the call writes into the arena
};

}  // namespace wd::forge
