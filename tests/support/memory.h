// Memory on the device under test, arranged so that a stray access shows.
#pragma once

#include <warpdecode/warpdecode.h>

#include <memory>
#include <optional>
#include <vector>

#include "support/buffers.h"

namespace wd::test {

enum class Fence : uint8_t {
  kBands,      // poison on either side, checked afterwards
  kPageEnd,    // ends at an unmapped page
  kPageStart,  // starts after one
  kExact,      // an allocation of exactly its size, for the sanitizers to watch
};

// Its contents start undefined.
class Region {
 public:
  Region(wd_device device, size_t bytes, Fence fence);

  [[nodiscard]] uint8_t* data() const { return data_; }
  [[nodiscard]] size_t size() const { return size_; }
  [[nodiscard]] Region slice(size_t offset, size_t bytes) const;
  void poison() const;
  void write(size_t offset, const void* from, size_t bytes) const;
  [[nodiscard]] Bytes read(size_t offset, size_t bytes) const;
  [[nodiscard]] Bytes contents() const;  // throws if a band was written

 private:
  void fill(uint8_t* address, size_t bytes) const;
  void copy(void* to, const void* from, size_t bytes) const;

  wd_device device_;
  size_t size_;
  size_t band_ = 0;
  std::shared_ptr<void> owner_;
  uint8_t* data_ = nullptr;
};

// A copy of host buffers on a device. Between bands they share one allocation, since each GPU transfer is slow.
class Mirror {
 public:
  Mirror(wd_device device, Buffers buffers, Fence fence);

  void upload() const;
  [[nodiscard]] std::vector<Bytes> contents() const;  // throws if a band was written
  [[nodiscard]] const std::vector<Region>& regions() const { return regions_; }

  // Addresses outside the buffers pass through.
  [[nodiscard]] Relocate relocator() const;

 private:
  Buffers buffers_;
  std::optional<Region> whole_;
  std::vector<Region> regions_;
};

// Maps each address in buffer i to the same offset from bases[i].
Relocate relocator(const Buffers& buffers, const std::vector<uint8_t*>& bases);

}  // namespace wd::test
