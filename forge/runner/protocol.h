// What the judge and a candidate's runner say to each other. Nothing that the runner says is trusted.
//
// The runner sends an empty message before it loads the candidate, and a Reply after. Then, for each call:
//   kPrepare, followed by a wf_tensor for each argument   the arena still holds the last call's values
//   kGo                                                   the arena now holds fresh inputs
//   kConfirm                                              has anything happened since the call returned?
// Each is answered by a Reply, followed by text: the fault, or the names of the kernels, one a line.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace wd::forge {

inline constexpr int kRunnerChannelFd = 3;
inline constexpr std::size_t kMaxReplyText = 16U << 10;

struct Request {
  enum class Kind : std::uint8_t { kPrepare, kGo, kConfirm };
  std::uint64_t ticket = 0;       // random, and repeated in the reply
  std::uint64_t arena_bytes = 0;  // with a new arena's descriptor attached; a tensor's `data` is its offset there
  std::int32_t input_count = 0;
  std::int32_t output_count = 0;
  Kind kind = Kind::kPrepare;
};

// candidate.py has the same numbers.
enum class Outcome : std::uint8_t { kOk, kError, kWrongShape, kWrongDtype, kNotATensor, kWorkedLate, kFatal };

struct Reply {
  std::uint64_t ticket = 0;
  double seconds = 0;
  Outcome outcome = Outcome::kOk;
  std::uint8_t device_timed = 0;
};

template <class T>
std::string bytes_of_struct(const T& value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

// Reads a T off the front of `bytes`.
template <class T>
bool take_struct(std::string_view& bytes, T& value) {
  if (bytes.size() < sizeof value) return false;
  bytes.copy(reinterpret_cast<char*>(&value), sizeof value);
  bytes.remove_prefix(sizeof value);
  return true;
}

}  // namespace wd::forge
