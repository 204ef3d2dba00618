#include "forge/runner/outputs.h"

#include <fcntl.h>

#include <algorithm>
#include <system_error>

namespace wd::forge {

void Outputs::expect(const Request& request, std::string_view tensors, int arena_fd) {
  constexpr int kWatchedBytes = 24;
  if (request.arena_bytes != 0) arena_ = memory_->map_arena(arena_fd, request.arena_bytes);
  tensors.remove_prefix(request.input_count * sizeof(wf_tensor));
  outputs_.clear();
  for (wf_tensor tensor{}; take_struct(tensors, tensor);) outputs_.push_back(tensor);
  watched_.clear();
  for (int round = 0; round < kWatchedBytes; ++round) {
    for (std::size_t i = 0; i < outputs_.size(); ++i) {
      const std::size_t size = size_in_bytes(outputs_[i]);
      if (size != 0) watched_.push_back({i, round == 0 ? size - 1 : random_() % size, 0});
    }
  }
}

void Outputs::expect_from(pid_t runner, std::uint64_t results) {
  if (runner_memory_.get() < 0) {
    runner_memory_ = Descriptor(open(("/proc/" + std::to_string(runner) + "/mem").c_str(), O_RDONLY | O_CLOEXEC));
  }
  if (runner_memory_.get() < 0) {
    throw std::system_error(errno, std::generic_category(),
                            "Returned outputs cannot be read here, so write them in place");
  }
  results_ = results;
  returned_.assign(outputs_.size(), 0);
}

void Outputs::glimpse() {
  if (returned_.empty()) {
    for (Watched& byte : watched_) byte.seen = in_arena(byte.output)[byte.offset];
    return;
  }
  read_runner(returned_.data(), returned_.size() * sizeof returned_[0], results_);
  for (Watched& byte : watched_) read_runner(&byte.seen, 1, returned_[byte.output] + byte.offset);
}

bool Outputs::fetch() {
  for (std::size_t i = 0; i < returned_.size(); ++i) {
    if (!read_runner(in_arena(i), size_in_bytes(outputs_[i]), returned_[i])) return false;
  }
  return true;
}

bool Outputs::have_changed() const {
  return std::ranges::any_of(watched_,
                             [&](const Watched& byte) { return byte.seen != in_arena(byte.output)[byte.offset]; });
}

char* Outputs::in_arena(std::size_t output) const {
  return arena_ + reinterpret_cast<std::uintptr_t>(outputs_[output].data);
}

bool Outputs::read_runner(void* to, std::size_t bytes, std::uint64_t address) const {
  for (std::size_t done = 0; done < bytes;) {
    const ssize_t count =
        pread(runner_memory_.get(), static_cast<char*>(to) + done, bytes - done, static_cast<off_t>(address + done));
    if (count <= 0) return false;
    done += count;
  }
  return true;
}

}  // namespace wd::forge
