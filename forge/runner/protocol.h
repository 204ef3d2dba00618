// What the judge, a supervisor and its runner say to each other. A runner that holds a candidate is not trusted.
//
//   judge <-> supervisor <-> runner
//
// The runner sends an empty message before it loads the candidate, and a Reply after. Then, for each call:
//   kPrepare, and a wf_tensor for each argument   the runner replies, and stops itself just before the call
//   kGo                                           the arena now holds fresh inputs; the supervisor times the call
//   kConfirm                                      the supervisor says whether anything has happened since
// On a GPU, kRecording fetches the last call's launches, and kLoad hands them to a runner that holds no candidate.
// Each is answered by a Reply, followed by text: the fault, the kernels' names, one a line, counters or the recording.
#pragma once

#include <unistd.h>

#include <csignal>
#include <cstdint>
#include <string>
#include <string_view>

#include "forge/problem/dtype.h"
#include "forge/runner/warpforge.h"

namespace wd::forge {

inline constexpr int kRunnerChannelFd = 3;
inline constexpr int kReturnedFd = 4;  // a pipe to the supervisor
inline constexpr std::size_t kMaxReplyText = 16U << 10;
inline constexpr std::size_t kMaxRecordingBytes = std::size_t{1} << 30;
inline constexpr double kCardProbeSeconds = 5e-3;  // longer than a GPU's time slice

// The two ends of the span that the supervisor times.
inline void await_go() { kill(getpid(), SIGSTOP); }
inline bool signal_return() { return write(kReturnedFd, "", 1) == 1; }

struct Request {
  enum class Kind : std::uint8_t { kPrepare, kGo, kConfirm, kRecording, kLoad };
  std::uint64_t ticket = 0;       // random for each call, and repeated in the replies
  std::uint64_t arena_bytes = 0;  // with a new arena's descriptor attached; a tensor's `data` is its offset there
  std::int32_t input_count = 0;
  std::int32_t output_count = 0;
  Kind kind = Kind::kPrepare;
  bool times_itself = false;  // the runner is trusted, and so is its timer
  bool returns = false;       // the call returns its outputs, which are then copied to the arena
  bool records = false;
  bool counts = false;  // a replay reads the hardware's counters, and is not timed
};

// candidate.py has the same numbers.
enum class Outcome : std::uint8_t { kOk, kError, kWrongShape, kWrongDtype, kNotATensor, kWorkedLate, kFatal };

struct Reply {
  std::uint64_t ticket = 0;
  double seconds = 0;  // by the runner's timer
  Outcome outcome = Outcome::kOk;
  std::uint8_t device_timed = 0;
  std::uint64_t results = 0;      // after kPrepare: where the runner will list the returned outputs' addresses
  double supervised_seconds = 0;  // after kGo, and written by the supervisor
};

inline std::size_t size_in_bytes(const wf_tensor& tensor) {
  return tensor.elements * bytes_of(static_cast<DType>(tensor.dtype));
}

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
