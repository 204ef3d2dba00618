// The CUDA back end as the rest of the library sees it: no CUDA header is needed. In a build without the toolkit,
// device_count() is 0 and everything else throws.
#pragma once

#include <warpdecode/warpdecode.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "ops/moe/block.h"

namespace wd::cuda {

int device_count();
void require_device();  // throws why there is none
std::string device_name();
std::string_view current_card();    // the same name, without allocating; only in a build with the toolkit
int memory_gigabytes_per_second();  // the current card's peak; likewise

PlanSummary plan_block(const wd_context& context, const Block& block, int64_t tokens, int top_k);
void run_block(const wd_context& context, const Block& block, const Batch& batch);

// Memory on the current device, for the programs and tests. The library's calls allocate nothing.
struct FreeOnDevice {
  void operator()(uint8_t* data) const;
};
using DeviceMemory = std::unique_ptr<uint8_t, FreeOnDevice>;

DeviceMemory allocate(size_t bytes);
void copy(void* to, const void* from, size_t bytes);  // in any direction; waits for the default stream and the copy

}  // namespace wd::cuda
