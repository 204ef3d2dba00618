#pragma once

#include <cstdint>
#include <vector>

#include "checkpoint/config.h"
#include "checkpoint/family.h"

namespace wd::checkpoint {

constexpr int kMaxLayers = 1024;

enum class LayerKind : uint8_t { kDense, kMoe, kHashMoe };

// One for each decoder layer.
std::vector<LayerKind> layer_kinds(const Family& family, const Config& config);

}  // namespace wd::checkpoint
