#include "forge/system/channel.h"

#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <system_error>

namespace wd::forge {
namespace {

constexpr double kSendSeconds = 60;

// The header of one sendmsg or recvmsg, with room for one descriptor.
struct Envelope {
  Envelope(char* data, std::size_t size) : part{data, size} {
    header.msg_iov = &part;
    header.msg_iovlen = 1;
    header.msg_control = control.data();
    header.msg_controllen = CMSG_LEN(sizeof(int));
  }
  iovec part;
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header = {};
};

bool wait_for(int fd, decltype(pollfd::events) event, Clock::time_point deadline) {
  constexpr std::int64_t kLongestPollMs = 1 << 30;
  while (true) {
    const std::int64_t left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now()).count();
    pollfd ready = {fd, event, 0};
    if (poll(&ready, 1, static_cast<int>(std::clamp<std::int64_t>(left, 0, kLongestPollMs))) > 0) return true;
    if (left <= 0) return false;
  }
}

}  // namespace

std::pair<Channel, Descriptor> Channel::open() {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    throw std::system_error(errno, std::generic_category(), "socketpair");
  }
  return {Channel(Descriptor(ends[0])), Descriptor(ends[1])};
}

bool Channel::send(std::string_view bytes, int attached_fd) {
  const auto length = static_cast<std::uint32_t>(bytes.size());
  std::string frame(sizeof length, '\0');
  std::memcpy(frame.data(), &length, sizeof length);
  frame += bytes;
  for (std::size_t sent = 0; sent < frame.size();) {
    Envelope envelope(&frame[sent], frame.size() - sent);
    cmsghdr* rights = CMSG_FIRSTHDR(&envelope.header);
    *rights = {CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS};
    std::memcpy(CMSG_DATA(rights), &attached_fd, sizeof attached_fd);
    if (attached_fd < 0 || sent > 0) envelope.header.msg_controllen = 0;
    const ssize_t count = sendmsg(socket_.get(), &envelope.header, MSG_NOSIGNAL | MSG_DONTWAIT);
    if (count >= 0) {
      sent += count;
    } else if (errno != EAGAIN || !wait_for(socket_.get(), POLLOUT, after(kSendSeconds))) {
      fault_ = Fault::kClosed;
      return false;
    }
  }
  return true;
}

std::optional<Message> Channel::receive(std::size_t max_bytes, Clock::time_point deadline) {
  Message message;
  std::uint32_t length = 0;
  if (!read_exactly(reinterpret_cast<char*>(&length), sizeof length, message.attached, deadline)) return std::nullopt;
  if (length > max_bytes) {
    fault_ = Fault::kTooLong;
    return std::nullopt;
  }
  message.bytes.resize(length);
  if (!read_exactly(message.bytes.data(), length, message.attached, deadline)) return std::nullopt;
  return message;
}

bool Channel::read_exactly(char* data, std::size_t size, Descriptor& attached, Clock::time_point deadline) {
  for (std::size_t got = 0; got < size;) {
    if (!wait_for(socket_.get(), POLLIN, deadline)) {
      fault_ = Fault::kTimedOut;
      return false;
    }
    Envelope envelope(data + got, size - got);
    const ssize_t count = recvmsg(socket_.get(), &envelope.header, MSG_CMSG_CLOEXEC | MSG_DONTWAIT);
    if (count < 0 && errno == EAGAIN) continue;
    if (count <= 0) {
      fault_ = Fault::kClosed;
      return false;
    }
    got += count;
    if (const cmsghdr* rights = CMSG_FIRSTHDR(&envelope.header); rights != nullptr && rights->cmsg_type == SCM_RIGHTS) {
      int fd = -1;
      std::memcpy(&fd, CMSG_DATA(rights), sizeof fd);
      attached = Descriptor(fd);
    }
  }
  return true;
}

}  // namespace wd::forge
