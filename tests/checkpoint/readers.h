// Feeds bytes to the readers. The seeded test and the libFuzzer target share it.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <string>
#include <string_view>

#include "base/error.h"
#include "checkpoint/model.h"
#include "checkpoint/safetensors.h"

namespace wd::checkpoint {

// Aborts if an accepted header could lead to a read outside the file.
inline void read_as_header(std::string_view text) {
  constexpr int64_t kDataBytes = 256;
  const int64_t start = 8 + static_cast<int64_t>(text.size());
  int64_t total = 0;
  for (const auto& [name, tensor] : parse_header(text, start + kDataBytes, "file")) {
    const bool sized = tensor.dtype == Dtype::kOther || tensor.bytes == count_of(tensor.shape) * bytes_of(tensor.dtype);
    total += tensor.bytes;
    if (!sized || tensor.offset < start || tensor.offset + tensor.bytes > start + kDataBytes) std::abort();
  }
  if (total > kDataBytes) std::abort();
}

// Returns how many of the three accepted it. Any exception but an Error is a fault.
inline int read_in_every_way(std::string_view text) {
  int accepted = 0;
  const auto attempt = [&](const auto& read) {
    try {
      read();
      ++accepted;
    } catch (const Error& error) {
      if (std::string_view(error.what()).find('\n') != std::string_view::npos) std::abort();
    }
  };
  attempt([&] { read_as_header(text); });
  attempt([&] { parse_index(std::string(text), "file", [](const std::string&, const std::string&) {}); });
  attempt([&] { parse_model(text); });
  return accepted;
}

}  // namespace wd::checkpoint
