// Messages over a local socket: a 32-bit length, the bytes, and perhaps a descriptor. The runners use this too.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "forge/system/descriptor.h"

namespace wd::forge {

using Clock = std::chrono::steady_clock;

inline Clock::time_point after(double seconds) {
  return Clock::now() + std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(seconds));
}

inline double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

struct Message {
  std::string bytes;
  Descriptor attached;
};

class Channel {
 public:
  enum class Fault : std::uint8_t { kNone, kClosed, kTimedOut, kTooLong };

  Channel() = default;
  explicit Channel(Descriptor socket) : socket_(std::move(socket)) {}
  // One end, and the other for a child.
  static std::pair<Channel, Descriptor> open();

  // Fails if the peer leaves earlier messages unread for long.
  bool send(std::string_view bytes, int attached_fd = -1);
  std::optional<Message> receive(std::size_t max_bytes, Clock::time_point deadline = Clock::time_point::max());
  [[nodiscard]] Fault fault() const { return fault_; }

 private:
  bool read_exactly(char* data, std::size_t size, Descriptor& attached, Clock::time_point deadline);

  Descriptor socket_;
  Fault fault_ = Fault::kNone;
};

}  // namespace wd::forge
