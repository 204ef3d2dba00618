#include "forge/campaign/model/wire.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>

#include "forge/problem/json.h"
#include "forge/system/files.h"
#include "forge/system/text.h"

namespace wd::forge {
namespace {

// Users give a host, a base URL with a version, or the whole address.
std::string address_of(const Endpoint& endpoint) {
  constexpr std::array<const char*, 3> kRoutes = {"/chat/completions", "/messages", "/responses"};
  const std::string route = kRoutes.at(static_cast<std::size_t>(endpoint.api));
  const std::string query = endpoint.query.empty() ? "" : "?" + endpoint.query;
  std::string url = endpoint.url;
  if (contains(url, route)) return url + query;
  while (url.ends_with('/')) url.pop_back();
  const bool has_path = split(url, '/').size() > 3;
  const bool versioned = url.ends_with("/v1") || (has_path && endpoint.api != Endpoint::Api::kAnthropic);
  return url + (versioned ? "" : "/v1") + route + query;
}

Json message(const char* role, const std::string& content) {
  Json json;
  json["role"] = role;
  json["content"] = content;
  return json;
}

void add_conversation(const Prompt& prompt, Json& messages) {
  for (std::size_t i = 0; i < prompt.messages.size(); ++i)
    messages.push_back(message(i % 2 == 0 ? "user" : "assistant", prompt.messages[i]));
}

// Anthropic caches a prompt up to each such block. OpenAI needs no mark.
Json cached_block(const std::string& text) {
  Json blocks;
  blocks[0]["type"] = "text";
  blocks[0]["text"] = text;
  blocks[0]["cache_control"]["type"] = "ephemeral";
  return blocks;
}

void write_messages(const Endpoint& endpoint, const Prompt& prompt, Json& body) {
  body["max_tokens"] = endpoint.max_tokens;
  body["system"] = cached_block(prompt.system);
  add_conversation(prompt, body["messages"]);
  body["messages"].back()["content"] = cached_block(prompt.messages.back());
  if (endpoint.effort.empty()) return;
  body["thinking"]["type"] = "adaptive";
  body["output_config"]["effort"] = endpoint.effort;
}

void write_chat(const Endpoint& endpoint, const Dialect& dialect, const Prompt& prompt, Json& body) {
  body[dialect.max_completion_tokens ? "max_completion_tokens" : "max_tokens"] = endpoint.max_tokens;
  if (endpoint.stream && dialect.stream_options) body["stream_options"]["include_usage"] = true;
  if (!endpoint.effort.empty()) body["reasoning_effort"] = endpoint.effort;
  body["messages"].push_back(message("system", prompt.system));
  add_conversation(prompt, body["messages"]);
}

void write_responses(const Endpoint& endpoint, const Prompt& prompt, Json& body) {
  body["max_output_tokens"] = endpoint.max_tokens;
  body["store"] = false;  // the whole conversation is sent each time
  body["prompt_cache_key"] = sha256(prompt.system + prompt.messages.front());
  if (!endpoint.effort.empty()) body["reasoning"]["effort"] = endpoint.effort;
  body["instructions"] = prompt.system;
  add_conversation(prompt, body["input"]);
}

// Servers differ, so a member of an unexpected type reads as absent.
const Json& member(const Json& object, const char* name) {
  static const Json absent;
  return object.is_object() && object.contains(name) ? object[name] : absent;
}

std::string text_of(const Json& value) { return value.is_string() ? value.get<std::string>() : ""; }

std::int64_t count_of(const Json& usage, const char* name) {
  constexpr std::uint64_t kMaxCount = 1'000'000'000;
  const Json& value = member(usage, name);
  return value.is_number_unsigned() ? static_cast<std::int64_t>(std::min(value.get<std::uint64_t>(), kMaxCount)) : 0;
}

// A string, or a list of blocks of which only text counts: thinking is left out.
std::string content_of(const Json& content) {
  if (!content.is_array()) return text_of(content);
  std::string text;
  for (const Json& block : content) text += text_of(member(block, "text"));
  return text;
}

// A stream's counts are running totals.
void read_usage(const Json& usage, Answer& answer) {
  const std::int64_t cached =
      count_of(usage, "cache_read_input_tokens") + count_of(usage, "cache_creation_input_tokens");
  answer.input_tokens =
      std::max({answer.input_tokens, count_of(usage, "prompt_tokens"), count_of(usage, "input_tokens") + cached});
  answer.output_tokens =
      std::max({answer.output_tokens, count_of(usage, "completion_tokens"), count_of(usage, "output_tokens")});
}

void read_stop(const Json& reason, Answer& answer) {
  if (text_of(reason).empty()) return;
  answer.stop_reason = text_of(reason);
  answer.complete = true;
}

void read_error(const Json& error, Answer& answer) {
  answer.failed = true;
  answer.error_type = trim(text_of(member(error, "type")) + " " + text_of(member(error, "code")));
  answer.error_message = error.is_string() ? text_of(error) : text_of(member(error, "message"));
}

// A response of the Responses API, which a stream's last event repeats whole.
void read_response(const Json& response, Answer& answer) {
  if (!member(response, "error").is_null()) read_error(member(response, "error"), answer);
  read_usage(member(response, "usage"), answer);
  answer.text.clear();
  for (const Json& item : member(response, "output")) {
    if (text_of(member(item, "type")) != "message") continue;
    answer.text += content_of(member(item, "content"));
    for (const Json& part : member(item, "content")) answer.refusal += text_of(member(part, "refusal"));
  }
  read_stop(member(response, "status"), answer);
  read_stop(member(member(response, "incomplete_details"), "reason"), answer);
}

void read_response_event(const std::string& type, const Json& event, Answer& answer) {
  if (type == "response.output_text.delta") answer.text += text_of(member(event, "delta"));
  if (type.starts_with("response.reasoning")) answer.thinking += text_of(member(event, "delta"));
  if (type == "response.completed" || type == "response.incomplete" || type == "response.failed")
    read_response(member(event, "response"), answer);
}

// The APIs share no member with different meanings, so one reader serves all, whole or in events.
void read_object(const Json& object, Answer& answer) {
  const std::string type = text_of(member(object, "type"));
  if (type.starts_with("response.")) return read_response_event(type, object, answer);
  if (text_of(member(object, "object")) == "response") return read_response(object, answer);
  if (!member(object, "error").is_null()) read_error(member(object, "error"), answer);
  read_usage(member(object, "usage"), answer);
  read_usage(member(member(object, "message"), "usage"), answer);
  if (const Json& choices = member(object, "choices"); choices.is_array() && !choices.empty()) {
    const Json& choice = choices.front();
    const Json& said = member(choice, choice.contains("delta") ? "delta" : "message");
    answer.text += content_of(member(said, "content"));
    answer.thinking += text_of(member(said, said.contains("reasoning_content") ? "reasoning_content" : "reasoning"));
    answer.refusal += text_of(member(said, "refusal"));
    read_stop(member(choice, "finish_reason"), answer);
    return;
  }
  answer.text += content_of(member(object, "content"));
  answer.text += text_of(member(member(object, "content_block"), "text"));
  answer.text += text_of(member(member(object, "delta"), "text"));
  answer.thinking += text_of(member(member(object, "delta"), "thinking"));
  const Json& ending = type == "message_delta" ? member(object, "delta") : object;
  read_stop(member(ending, "stop_reason"), answer);
  if (answer.stop_reason == "refusal") answer.refusal += text_of(member(member(ending, "stop_details"), "explanation"));
  if (type == "message_stop") answer.complete = true;
  if (!answer.failed && (type == "error" || text_of(member(object, "object")) == "error")) read_error(object, answer);
}

void read_events(const std::string& body, Answer& answer) {
  std::string data;
  for (const std::string& line : split(body + "\n", '\n')) {
    if (line.starts_with("data:")) data.append(line, 5).append("\n");
    if (!trim(line).empty() || data.empty()) continue;
    if (trim(data) == "[DONE]") answer.complete = true;
    read_object(Json::parse(data, nullptr, false), answer);
    data.clear();
  }
}

}  // namespace

HttpRequest make_request(const Endpoint& endpoint, const Dialect& dialect, const std::string& key,
                         const Prompt& prompt) {
  HttpRequest request{address_of(endpoint), {"Content-Type: application/json"}, "", endpoint.timeout_seconds};
  Json body;
  body["model"] = endpoint.model;
  body["stream"] = endpoint.stream;
  if (endpoint.api == Endpoint::Api::kAnthropic) {
    request.headers.push_back("anthropic-version: " + endpoint.anthropic_version);
    if (!key.empty()) request.headers.push_back("x-api-key: " + key);
    write_messages(endpoint, prompt, body);
  } else {
    if (!key.empty()) request.headers.push_back("Authorization: Bearer " + key);
    endpoint.api == Endpoint::Api::kOpenAi ? write_chat(endpoint, dialect, prompt, body)
                                           : write_responses(endpoint, prompt, body);
  }
  if (!endpoint.extra_body.empty()) body.merge_patch(Json::parse(endpoint.extra_body));
  request.body = dump(body);
  return request;
}

Answer read_answer(const std::string& body) {
  Answer answer;
  const Json whole = Json::parse(body, nullptr, false);
  if (whole.is_discarded()) {
    read_events(body, answer);
  } else {
    read_object(whole, answer);
    answer.complete = answer.complete || !answer.text.empty();
  }
  return answer;
}

}  // namespace wd::forge
