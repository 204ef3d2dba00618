// One call's work on the GPU, as data: its machine code, the memory that it uses, and its launches and copies.
// Addresses are those of the process that was recorded.
#pragma once

#include <array>
#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <vector>

#include "forge/runner/cuda/library.h"
#include "forge/runner/protocol.h"

namespace wd::forge {

struct Extent {
  std::uint64_t address = 0;
  std::uint64_t bytes = 0;

  [[nodiscard]] bool holds(std::uint64_t pointer) const { return pointer - address < bytes; }
};

// An allocation, or a module's variable.
struct Buffer {
  Extent extent;
  std::uint64_t module = 0;
  std::string variable;  // empty for an allocation
  std::string content;   // before the call; empty for zeros

  void visit(auto& archive) { archive(extent, module, variable, content); }
};

struct Step {
  enum class Kind : std::uint8_t { kLaunch, kFill, kCopy, kUpload, kRecordEvent, kAwaitEvent, kAwaitAll };
  Kind kind = Kind::kAwaitAll;
  std::uint64_t stream = 0;  // 0 is the legacy stream
  std::uint32_t stream_flags = 0;
  std::uint64_t to = 0;     // or the event
  std::uint64_t from = 0;   // or the value to fill with
  std::uint64_t count = 0;  // of bytes; for kFill, of values
  std::uint32_t value_bytes = 0;
  std::string data;  // kUpload's bytes, or kLaunch's parameters as the kernel lays them out
  std::uint64_t module = 0;
  std::string kernel;
  std::array<std::uint32_t, 3> grid{};
  std::array<std::uint32_t, 3> block{};
  std::uint32_t shared_bytes = 0;
  std::int32_t carveout = -1;
  std::vector<CUlaunchAttribute> attributes;

  void visit(auto& archive) {
    archive(kind, stream, stream_flags, to, from, count, value_bytes, data, module, kernel, grid, block, shared_bytes,
            carveout, attributes);
  }
};

struct Recording {
  std::vector<std::string> modules;
  Extent arena;
  std::vector<Buffer> buffers;  // variables first
  std::vector<Step> steps;
  std::vector<std::uint64_t> results;  // 0 for an output that is written in place

  void visit(auto& archive) { archive(modules, arena, buffers, steps, results); }
};

// Writes a recording to bytes, or reads one from them.
template <bool kReads>
struct Archive {
  std::conditional_t<kReads, std::string_view, std::string> bytes;

  void operator()(auto&... values) { (pass(values), ...); }

  void pass_bytes(void* data, std::size_t size) {
    if constexpr (kReads) {
      if (size > bytes.size()) throw std::runtime_error("the recording is cut short");
      bytes.remove_prefix(bytes.copy(static_cast<char*>(data), size));
    } else {
      bytes.append(static_cast<const char*>(data), size);
    }
  }

  template <class T>
  void pass(T& value) {
    if constexpr (requires { value.visit(*this); }) {
      value.visit(*this);
    } else if constexpr (std::is_trivially_copyable_v<T>) {
      pass_bytes(&value, sizeof value);
    } else {
      std::uint64_t size = value.size();
      pass(size);
      if (kReads && size > bytes.size()) throw std::runtime_error("the recording is cut short");
      value.resize(size);
      if constexpr (std::is_same_v<T, std::string>) {
        pass_bytes(value.data(), size);
      } else {
        for (auto& item : value) pass(item);
      }
    }
  }
};

// Calls `visit` on each aligned 64-bit word, which it may change. Any of them could be a pointer; a TMA descriptor
// starts with one.
void for_each_word(std::string& bytes, const auto& visit) {
  for (std::size_t at = 0; at + sizeof(std::uint64_t) <= bytes.size(); at += sizeof(std::uint64_t)) {
    std::uint64_t word = 0;
    std::memcpy(&word, &bytes[at], sizeof word);
    visit(word);
    std::memcpy(&bytes[at], &word, sizeof word);
  }
}

// Where each of a kernel's parameters lies among them all.
inline std::vector<Extent> parameters_of(CUfunction function) {
  using Query = CUresult(CUfunction, std::size_t, std::size_t*, std::size_t*);  // not in headers before CUDA 12.4
  static auto* const query = find_function<Query>(driver(), "cuFuncGetParamInfo");
  std::vector<Extent> parameters;
  for (std::size_t offset = 0, size = 0; query(function, parameters.size(), &offset, &size) == CUDA_SUCCESS;) {
    parameters.push_back({offset, size});
  }
  return parameters;
}

}  // namespace wd::forge
