// Checks of the tensors, and other fields, that several operations take.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <limits>

#include "ops/arguments.h"
#include "ops/moe/views.h"

namespace wd {

constexpr int64_t kMaxTokens = std::numeric_limits<int32_t>::max();

void require_width(int32_t width, Field field);
void require_known(int32_t value, int32_t last, Field field);
wd_dtype bf16_by_default(int32_t dtype, Field field);
wd_dtype f32_by_default(int32_t dtype, Field field);
float checked_factor(float factor, Field field);  // finite; 0 means 1
float checked_epsilon(float epsilon, Field field);
Activation checked_activation(int32_t kind, float alpha, float beta, float limit, const char* owner);

// Aligned to its type.
Rows checked_rows(const void* data, int64_t stride, wd_dtype dtype, int64_t columns, Field field,
                  const char* stride_name);

// BF16, with every row aligned to 16 bytes. The optional ones give null rows for a null pointer.
Rows checked_vectors(const void* data, int64_t stride, int64_t columns, Field field, const char* stride_name);
Rows optional_vectors(const void* data, int64_t stride, int64_t columns, Field field, const char* stride_name);

template <class T>
const T* optional_array(const T* data, Field field) {
  if (data != nullptr) require_pointer(data, sizeof(T), field);
  return data;
}

// The memory that a tensor covers; none if its data is null.
struct Footprint {
  Rows rows;
  int64_t count;
  int64_t columns;
  Field field;
};

// Different columns of one wider tensor do not overlap.
bool overlap(const Footprint& left, const Footprint& right);

// Throws if an output overlaps an input or another output.
void require_apart(std::initializer_list<Footprint> outputs, std::initializer_list<Footprint> inputs);

}  // namespace wd
