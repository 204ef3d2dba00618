#pragma once

#include <cstdint>
#include <string>

namespace wd::forge {

struct Endpoint {
  enum class Api : std::uint8_t { kOpenAi, kAnthropic, kResponses };
  Api api = Api::kOpenAi;
  std::string url;    // without its query,
  std::string query;  // which may hold a key
  std::string model;
  std::string api_key_env;  // the variable's name; empty if the server wants no key
  std::int64_t max_tokens = 16'000;
  std::int64_t context_tokens = 128'000;
  std::string effort;  // how hard a thinking model thinks; empty: its default
  bool stream = true;
  int retries = 6;
  double timeout_seconds = 600;  // of silence
  std::string anthropic_version = "2023-06-01";
  std::string extra_body;  // a JSON object, merged into each request
};

}  // namespace wd::forge
