#include "forge/campaign/scripted_server.h"

#include <netinet/in.h>
#include <sys/socket.h>

#include <array>

#include "base/error.h"
#include "forge/system/text.h"

namespace wd::forge {
namespace {

bool is_whole(const std::string& request) {
  constexpr std::string_view kLength = "Content-Length: ";
  const std::size_t body = request.find("\r\n\r\n");
  return body != std::string::npos &&
         request.size() >= body + 4 + std::stoul(request.substr(request.find(kLength) + kLength.size()));
}

bool receive(const Descriptor& connection, std::string& bytes) {
  std::array<char, 4096> buffer = {};
  const ssize_t count = recv(connection.get(), buffer.data(), buffer.size(), 0);
  if (count > 0) bytes.append(buffer.data(), count);
  return count > 0;
}

// One event for each half of the text, with TEXT standing for it.
std::string in_halves(const std::string& event, const std::string& text) {
  std::string events;
  for (const std::string& half : {text.substr(0, text.size() / 2), text.substr(text.size() / 2)}) {
    events += replace_all(event, "TEXT", replace_all(replace_all(half, "\"", "\\\""), "\n", "\\n"));
  }
  return events;
}

}  // namespace

ScriptedServer::ScriptedServer(std::vector<std::string> script)
    : script_(std::move(script)), listener_(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)) {
  sockaddr_in address = {};
  address.sin_family = AF_INET;
  address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  socklen_t size = sizeof address;
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  require(bind(listener_.get(), generic, size) == 0 && listen(listener_.get(), 8) == 0 &&
              getsockname(listener_.get(), generic, &size) == 0,
          "the scripted server cannot listen");
  url_ = fmt::format("http://127.0.0.1:{}", ntohs(address.sin_port));
  thread_ = std::thread([this] { serve(); });
}

ScriptedServer::~ScriptedServer() {
  shutdown(listener_.get(), SHUT_RDWR);
  thread_.join();
}

std::vector<std::string> ScriptedServer::requests() {
  const std::lock_guard lock(mutex_);
  return requests_;
}

void ScriptedServer::serve() {
  for (std::size_t turn = 0;; ++turn) {
    const Descriptor connection(accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC));
    if (connection.get() < 0) return;
    std::string request;
    while (!is_whole(request) && receive(connection, request)) {
    }
    {
      const std::lock_guard lock(mutex_);
      requests_.push_back(request);
    }
    const std::string& answer = script_[std::min(turn, script_.size() - 1)];
    send(connection.get(), answer.data(), answer.size(), MSG_NOSIGNAL);
    if (answer.empty()) receive(connection, request);  // until the client gives up
  }
}

std::string http_answer(int status, const std::string& body, const std::string& header) {
  return fmt::format("HTTP/1.1 {} Scripted\r\nConnection: close\r\n{}{}\r\n{}", status, header,
                     header.empty() ? "" : "\r\n", body);
}

std::string http_error(int status, const std::string& type, const std::string& message, const std::string& header) {
  return http_answer(status, fmt::format(R"({{"error": {{"type": "{}", "message": "{}"}}}})", type, message), header);
}

std::string openai_stream(const std::string& text, const std::string& finish_reason) {
  return http_answer(
      200, ": a comment\r\n\r\n" +
               in_halves("data: {\"choices\": [{\"delta\": {\"content\": \"TEXT\"}, \"finish_reason\": null}]}\r\n\r\n",
                         text) +
               R"(data: {"choices": [{"delta": {}, "finish_reason": ")" + finish_reason + R"("}]}

data: {"choices": [], "usage": {"prompt_tokens": 100, "completion_tokens": 20}}

data: [DONE]

)");
}

std::string anthropic_stream(const std::string& text, const std::string& stop_reason) {
  return http_answer(200, R"(event: message_start
data: {"type": "message_start", "message": {"usage": {"input_tokens": 60, "cache_read_input_tokens": 40, "output_tokens": 1}}}

event: content_block_delta
data: {"type": "content_block_delta", "delta": {"type": "thinking_delta", "thinking": "Hmm."}}

)" +
                              in_halves("data: {\"type\": \"content_block_delta\", \"delta\": {\"type\": "
                                        "\"text_delta\", \"text\": \"TEXT\"}}\n\n",
                                        text) +
                              R"(data: {"type": "message_delta", "delta": {"stop_reason": ")" + stop_reason +
                              R"("}, "usage": {"output_tokens": 20}}

data: {"type": "message_stop"}

)");
}

}  // namespace wd::forge
