// What the portable tests need from the CUDA runtime beyond cuda/device.h. Builds without it get a stand-in.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

namespace wd::test {

// Accessible memory with an unmapped page on either side.
struct Pages {
  std::shared_ptr<void> owner;
  std::span<uint8_t> bytes;
};

Pages map_gpu_pages(size_t bytes);  // for one thread only

void fill_gpu(void* address, uint8_t value, size_t bytes);

// The watchdog. After a fault or a hang no later test could use the GPU, so this names `work` and ends the process.
void wait_for_gpu(void* stream, const std::string& work);

}  // namespace wd::test
