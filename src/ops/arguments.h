// Checks that every kind of public argument needs.
#pragma once

#include <warpdecode/warpdecode.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <initializer_list>

namespace wd {

// The `size` with which a public struct starts.
size_t checked_size(const void* given, const char* name);

// Copies a public struct, which may come from a program built against an older or a newer header.
void copy_sized(const void* given, void* copy, size_t known_bytes, const char* name);

template <class Struct>
Struct read_sized(const Struct* given, const char* name) {
  Struct copy{};
  copy_sized(given, &copy, sizeof copy, name);
  return copy;
}

// Fills as much of a public struct as the caller's header knows. Its other fields may hold anything beforehand.
template <class Struct>
void write_sized(Struct* target, Struct filled, const char* name) {
  filled.size = checked_size(target, name);
  std::memcpy(target, &filled, std::min(filled.size, sizeof filled));
}

// A field of a public struct, for messages: "down.scales".
struct Field {
  const char* owner;
  const char* name;
};

// The first of `allowed` is the default.
wd_dtype checked_dtype(int32_t dtype, std::initializer_list<wd_dtype> allowed, Field field);

void require_range(int64_t value, int64_t lowest, int64_t highest, Field field);
void require_multiple(int64_t value, int64_t multiple, Field field);
void require_pointer(const void* pointer, int64_t alignment, Field field);

// Replaces 0 with `packed`. Otherwise the stride is at least `smallest` and a multiple of `alignment`.
int64_t checked_stride(int64_t stride, int64_t packed, int64_t smallest, int64_t alignment, Field field);

}  // namespace wd
