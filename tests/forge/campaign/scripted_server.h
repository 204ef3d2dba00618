#pragma once

#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "forge/system/files.h"

namespace wd::forge {

// An HTTP server on a free loopback port, which sends each connection the next answer of its script, or the last
// again. An empty answer is silence.
class ScriptedServer {
 public:
  explicit ScriptedServer(std::vector<std::string> script);
  ScriptedServer(const ScriptedServer&) = delete;
  ScriptedServer& operator=(const ScriptedServer&) = delete;
  ~ScriptedServer();

  [[nodiscard]] const std::string& url() const { return url_; }
  // Each with its headers.
  std::vector<std::string> requests();

 private:
  void serve();

  std::vector<std::string> script_;
  Descriptor listener_;
  std::string url_;
  std::mutex mutex_;
  std::vector<std::string> requests_;
  std::thread thread_;
};

std::string http_answer(int status, const std::string& body, const std::string& header = "");
std::string http_error(int status, const std::string& type, const std::string& message, const std::string& header = "");
// Both report 100 tokens in and 20 out.
std::string openai_stream(const std::string& text, const std::string& finish_reason = "stop");
std::string anthropic_stream(const std::string& text, const std::string& stop_reason = "end_turn");

}  // namespace wd::forge
