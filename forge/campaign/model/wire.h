// The APIs' requests and answers, as pure functions.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "forge/campaign/model/endpoint.h"
#include "forge/campaign/model/http.h"

namespace wd::forge {

struct Prompt {
  std::string system;
  std::vector<std::string> messages;  // the user's and the model's by turns; the user's first and last
};

// What OpenAI-compatible servers disagree on. Each is changed when a server's error names it.
struct Dialect {
  bool max_completion_tokens = false;
  bool stream_options = true;
};

HttpRequest make_request(const Endpoint& endpoint, const Dialect& dialect, const std::string& key,
                         const Prompt& prompt);

// An answer, streamed or not, whatever its status.
struct Answer {
  std::string text;
  std::string thinking;  // as far as it is shown
  std::string refusal;
  std::string stop_reason;
  bool complete = false;  // a stream that merely broke off is not
  std::int64_t input_tokens = 0;
  std::int64_t output_tokens = 0;
  bool failed = false;
  std::string error_type;  // with its code
  std::string error_message;
};

Answer read_answer(const std::string& body);

}  // namespace wd::forge
