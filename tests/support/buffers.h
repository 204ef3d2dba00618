#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

namespace wd::test {

// NaN in every floating-point type and scale, and -1 as an id.
constexpr uint8_t kPoison = 0xff;

using Bytes = std::vector<uint8_t>;

// The host memory behind some tensors. Copies share it.
struct Buffers {
  std::vector<std::shared_ptr<Bytes>> all;

  uint8_t* add(size_t bytes) { return all.emplace_back(std::make_shared<Bytes>(bytes, kPoison))->data(); }
  void share(const Buffers& other) { all.insert(all.end(), other.all.begin(), other.all.end()); }
};

// From an address in host buffers to the address that the library is given.
using Relocate = std::function<uint8_t*(const void*)>;

inline uint8_t* in_place(const void* address) { return static_cast<uint8_t*>(const_cast<void*>(address)); }

}  // namespace wd::test
