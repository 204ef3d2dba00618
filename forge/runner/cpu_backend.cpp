#include <fcntl.h>
#include <sys/mman.h>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#include <cerrno>
#include <cstring>
#include <system_error>

#include "forge/runner/backend.h"
#include "forge/system/channel.h"

namespace wd::forge {
namespace {

constexpr std::size_t kCacheLineBytes = 64;

class CpuBackend final : public Backend {
 public:
  Descriptor create_arena(std::size_t bytes) override {
    Descriptor file(memfd_create("arena", MFD_CLOEXEC | MFD_ALLOW_SEALING));
    // Sealed, or a candidate could shrink it under the reference.
    if (ftruncate(file.get(), static_cast<off_t>(bytes)) != 0 ||
        fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
      throw std::system_error(errno, std::generic_category(), "creating the arena");
    }
    return file;
  }

  char* map_arena(int fd, std::size_t bytes) override {
    if (bytes_ != 0) munmap(arena_, std::exchange(bytes_, 0));
    // Populated, so that no page fault is timed.
    arena_ = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, fd, 0);
    if (arena_ == MAP_FAILED) throw std::system_error(errno, std::generic_category(), "mapping the arena");
    bytes_ = bytes;
    return static_cast<char*>(arena_);
  }

  void copy(void* to, const void* from, std::size_t bytes) override { std::memmove(to, from, bytes); }
  void settle() override {}
  void start(double /*lead_seconds*/) override { start_ = Clock::now(); }
  Timing stop() override { return {seconds_since(start_), false, ""}; }

 private:
  void* arena_ = nullptr;
  std::size_t bytes_ = 0;
  Clock::time_point start_;
};

#if defined(__x86_64__)
__attribute__((target("clflushopt"))) void evict_unordered(char* data, std::size_t bytes) {
  for (std::size_t at = 0; at < bytes; at += kCacheLineBytes) _mm_clflushopt(data + at);
}
#endif

}  // namespace

std::unique_ptr<Backend> make_cpu_backend() { return std::make_unique<CpuBackend>(); }

void evict(const void* data, std::size_t bytes) {
  char* first = const_cast<char*>(static_cast<const char*>(data));
#if defined(__x86_64__)
  if (__builtin_cpu_supports("clflushopt")) {
    evict_unordered(first, bytes);
  } else {
    for (std::size_t at = 0; at < bytes; at += kCacheLineBytes) _mm_clflush(first + at);
  }
  _mm_mfence();
#else
  for (std::size_t at = 0; at < bytes; at += kCacheLineBytes) asm volatile("dc civac, %0" : : "r"(first + at));
  asm volatile("dsb ish" : : : "memory");
#endif
}

}  // namespace wd::forge
