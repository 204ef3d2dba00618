#include "ops/arguments.h"

#include <algorithm>
#include <cstring>
#include <string>

#include "base/error.h"
#include "format/dtype.h"

namespace wd {
namespace {

constexpr size_t kLargestStruct = 4096;
constexpr int64_t kLargestStride = int64_t{1} << 42;  // keeps every product of an index and a stride inside 64 bits

}  // namespace

size_t checked_size(const void* given, const char* name) {
  require(given != nullptr, "{} is null", name);
  size_t size = 0;
  std::memcpy(&size, given, sizeof size);
  require(size > sizeof size && size <= kLargestStruct, "{}.size is {}; set it to the struct's sizeof", name, size);
  return size;
}

void copy_sized(const void* given, void* copy, size_t known_bytes, const char* name) {
  const size_t size = checked_size(given, name);
  const auto* bytes = static_cast<const uint8_t*>(given);
  if (size > known_bytes && std::any_of(bytes + known_bytes, bytes + size, [](uint8_t byte) { return byte != 0; })) {
    fail(ErrorKind::kUnsupported, "{} sets fields that this release does not know (its size is {}, not {})", name, size,
         known_bytes);
  }
  std::memcpy(copy, given, std::min(size, known_bytes));
}

wd_dtype checked_dtype(int32_t dtype, std::initializer_list<wd_dtype> allowed, Field field) {
  if (dtype == WD_DTYPE_DEFAULT) return *allowed.begin();
  for (const wd_dtype candidate : allowed) {
    if (static_cast<int32_t>(candidate) == dtype) return candidate;
  }
  std::string names;
  for (const wd_dtype candidate : allowed) names.append(names.empty() ? "" : " or ").append(dtype_name(candidate));
  const bool known = dtype > 0 && dtype <= WD_E4M3;
  fail(ErrorKind::kInvalidArgument, "{}.{} is {}; it must be {}", field.owner, field.name,
       known ? dtype_name(static_cast<wd_dtype>(dtype)) : std::to_string(dtype), names);
}

void require_range(int64_t value, int64_t lowest, int64_t highest, Field field) {
  require(value >= lowest && value <= highest, "{}.{} is {}; it must be from {} to {}", field.owner, field.name, value,
          lowest, highest);
}

void require_multiple(int64_t value, int64_t multiple, Field field) {
  require(value % multiple == 0, "{}.{} is {}; it must be a multiple of {}", field.owner, field.name, value, multiple);
}

void require_pointer(const void* pointer, int64_t alignment, Field field) {
  require(pointer != nullptr, "{}.{} is null", field.owner, field.name);
  require(reinterpret_cast<uintptr_t>(pointer) % static_cast<uintptr_t>(alignment) == 0,
          "{}.{} must be aligned to {} bytes", field.owner, field.name, alignment);
}

int64_t checked_stride(int64_t stride, int64_t packed, int64_t smallest, int64_t alignment, Field field) {
  if (stride == 0) stride = packed;
  require_range(stride, smallest, kLargestStride, field);
  require_multiple(stride, alignment, field);
  return stride;
}

}  // namespace wd
