// Changes made in place to a matrix just read, to bring it to the library's layout.
#pragma once

#include <cstdint>

namespace wd::checkpoint {

// `data` is [rows, columns] of 4-byte elements.
using Repack = void (*)(void* data, int64_t rows, int64_t columns);

// From AWQ's words [N/8, K], each with one column of eight rows, to words [N, K/8].
void awq_weights_to_rows(void* data, int64_t rows, int64_t columns);
void awq_zero_points_in_order(void* data, int64_t rows, int64_t columns);
void signed_awq_weights_to_rows(void* data, int64_t rows, int64_t columns);
void signed_awq_zero_points_in_order(void* data, int64_t rows, int64_t columns);
void gptq_zero_points_plus_one(void* data, int64_t rows, int64_t columns);
void take_reciprocals(void* data, int64_t rows, int64_t columns);

}  // namespace wd::checkpoint
