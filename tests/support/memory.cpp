#include "support/memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <new>
#include <stdexcept>

#include "base/numbers.h"
#include "cuda/runtime/device.h"
#include "support/gpu.h"
#include "support/text.h"

namespace wd::test {
namespace {

constexpr size_t kBandBytes = 256;

// Pages that are never touched cost nothing, so this also serves for sparse tensors of many gigabytes.
Pages map_host_pages(size_t bytes) {
  const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  const size_t size = round_up(bytes, page);
  void* reserved = mmap(nullptr, size + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (reserved == MAP_FAILED) throw std::bad_alloc();
  const std::shared_ptr<void> owner(reserved, [=](void* start) { munmap(start, size + 2 * page); });
  uint8_t* first = static_cast<uint8_t*>(reserved) + page;
  if (mprotect(first, size, PROT_READ | PROT_WRITE) != 0) throw std::bad_alloc();
  return {owner, {first, size}};
}

std::shared_ptr<void> allocate(wd_device device, size_t bytes) {
  if (device == WD_DEVICE_CPU) return {::operator new(bytes), [](void* data) { ::operator delete(data); }};
  // The driver returns a block to the system when its last small allocation goes, which is slow.
  static const void* const keeps_block = cuda::allocate(1).release();
  static_cast<void>(keeps_block);
  return cuda::allocate(bytes);
}

size_t pitch_of(const Bytes& buffer) { return round_up(buffer.size(), kBandBytes) + kBandBytes; }

Bytes between_bands(const uint8_t* data, size_t size, size_t band) {
  for (size_t i = 0; i < band; ++i) {
    if (*(data - 1 - i) != kPoison) throw std::runtime_error(text("byte -", i + 1, " of ", size, " was written"));
    if (data[size + i] != kPoison) throw std::runtime_error(text("byte ", size + i, " of ", size, " was written"));
  }
  return {data, data + size};
}

}  // namespace

Region::Region(wd_device device, size_t bytes, Fence fence) : device_(device), size_(bytes) {
  if (bytes == 0) return;
  if (fence == Fence::kPageEnd || fence == Fence::kPageStart) {
    const Pages pages = device == WD_DEVICE_CPU ? map_host_pages(bytes) : map_gpu_pages(bytes);
    owner_ = pages.owner;
    data_ = fence == Fence::kPageEnd ? pages.bytes.last(bytes).data() : pages.bytes.data();
    return;
  }
  band_ = fence == Fence::kBands ? kBandBytes : 0;
  owner_ = allocate(device, bytes + 2 * band_);
  data_ = static_cast<uint8_t*>(owner_.get()) + band_;
  if (band_ != 0) fill(data_ - band_, bytes + 2 * band_);
}

void Region::fill(uint8_t* address, size_t bytes) const {
  if (bytes == 0) return;
  if (device_ == WD_DEVICE_CPU) {
    std::memset(address, kPoison, bytes);
  } else {
    fill_gpu(address, kPoison, bytes);
  }
}

void Region::copy(void* to, const void* from, size_t bytes) const {
  if (bytes == 0) return;
  if (device_ == WD_DEVICE_CPU) {
    std::memcpy(to, from, bytes);
  } else {
    cuda::copy(to, from, bytes);
  }
}

Region Region::slice(size_t offset, size_t bytes) const {
  Region part = *this;
  part.data_ += offset;
  part.size_ = bytes;
  part.band_ = 0;
  return part;
}

void Region::poison() const { fill(data_, size_); }

void Region::write(size_t offset, const void* from, size_t bytes) const { copy(data_ + offset, from, bytes); }

Bytes Region::read(size_t offset, size_t bytes) const {
  Bytes out(bytes);
  copy(out.data(), data_ + offset, bytes);
  return out;
}

Bytes Region::contents() const {
  Bytes all(size_ + 2 * band_);
  copy(all.data(), data_ - band_, all.size());
  return between_bands(all.data() + band_, size_, band_);
}

Mirror::Mirror(wd_device device, Buffers buffers, Fence fence) : buffers_(std::move(buffers)) {
  if (fence == Fence::kBands) {
    size_t offset = kBandBytes;
    for (const auto& buffer : buffers_.all) offset += pitch_of(*buffer);
    const Region& whole = whole_.emplace(device, offset, Fence::kExact);
    offset = kBandBytes;
    for (const auto& buffer : buffers_.all) {
      regions_.push_back(whole.slice(offset, buffer->size()));
      offset += pitch_of(*buffer);
    }
  } else {
    for (const auto& buffer : buffers_.all) regions_.emplace_back(device, buffer->size(), fence);
  }
  upload();
}

void Mirror::upload() const {
  if (!whole_) {
    for (size_t i = 0; i < regions_.size(); ++i) regions_[i].write(0, buffers_.all[i]->data(), regions_[i].size());
    return;
  }
  Bytes image(whole_->size(), kPoison);
  for (size_t i = 0; i < regions_.size(); ++i) {
    std::ranges::copy(*buffers_.all[i], image.begin() + (regions_[i].data() - whole_->data()));
  }
  whole_->write(0, image.data(), image.size());
}

std::vector<Bytes> Mirror::contents() const {
  const Bytes image = whole_ ? whole_->read(0, whole_->size()) : Bytes{};
  std::vector<Bytes> all;
  all.reserve(regions_.size());
  for (const Region& region : regions_) {
    all.push_back(whole_ ? between_bands(&image[region.data() - whole_->data()], region.size(), kBandBytes)
                         : region.contents());
  }
  return all;
}

Relocate Mirror::relocator() const {
  std::vector<uint8_t*> bases;
  bases.reserve(regions_.size());
  for (const Region& region : regions_) bases.push_back(region.data());
  return test::relocator(buffers_, bases);
}

Relocate relocator(const Buffers& buffers, const std::vector<uint8_t*>& bases) {
  return [buffers, bases](const void* address) {
    for (size_t i = 0; i < bases.size(); ++i) {
      const Bytes& buffer = *buffers.all[i];
      const uintptr_t offset = reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(buffer.data());
      if (offset < buffer.size()) return bases[i] + offset;
    }
    return in_place(address);
  };
}

}  // namespace wd::test
