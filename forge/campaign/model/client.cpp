#include "forge/campaign/model/client.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <ctime>

#include "base/error.h"
#include "forge/campaign/threads.h"
#include "forge/campaign/workers/worker.h"
#include "forge/system/text.h"

namespace wd::forge {
namespace {

constexpr double kFirstDelay = 0.5;  // seconds; these two are the official SDKs'
constexpr double kLongestDelay = 8;
constexpr double kLongestAskedDelay = 600;
constexpr std::size_t kQuotedBytes = 400;

bool mentions(const std::string& text, std::initializer_list<std::string_view> phrases) {
  return std::ranges::any_of(phrases, [&](std::string_view phrase) { return contains(text, phrase); });
}

// By type and wording, since the status varies from server to server.
bool is_overflow(const HttpResponse& response, const Answer& answer) {
  return response.status == 413 ||
         mentions(answer.error_type, {"exceed_context_size_error", "context_length_exceeded", "request_too_large"}) ||
         mentions(answer.error_message, {"prompt is too long", "maximum context length", "exceed context limit"});
}

bool is_final(const HttpResponse& response, const Answer& answer) {
  const int status = response.status;
  if (mentions(answer.error_type, {"insufficient_quota", "authentication_error", "permission_error"})) return true;
  return status >= 300 && status < 500 && status != 400 && status != 408 && status != 409 && status != 429;
}

// A bad request may be this prompt's fault, so it ends the turn but not the worker.
bool is_bad_request(const HttpResponse& response, const Answer& answer) {
  return response.status == 400 || (response.status == 200 && contains(answer.error_type, "invalid_request_error"));
}

std::string header_of(const HttpResponse& response, const std::string& name) {
  const auto found = response.headers.find(name);
  return found == response.headers.end() ? "" : found->second;
}

// In seconds; 0 if the server did not say.
double asked_delay(const HttpResponse& response) {
  const std::string milliseconds = header_of(response, "retry-after-ms");
  if (!milliseconds.empty()) return std::strtod(milliseconds.c_str(), nullptr) / 1000;
  const std::string delay = header_of(response, "retry-after");
  std::tm date = {};
  if (strptime(delay.c_str(), "%a, %d %b %Y %H:%M:%S", &date) != nullptr) {
    return std::difftime(timegm(&date), std::time(nullptr));
  }
  return std::strtod(delay.c_str(), nullptr);
}

ModelReply reply_in(Answer answer) {
  if (!answer.refusal.empty()) return {ModelReply::Ending::kRefused, std::move(answer.refusal)};
  if (mentions(answer.stop_reason, {"refusal", "content_filter"}))
    return {ModelReply::Ending::kRefused, "it stopped with " + answer.stop_reason};
  const bool cut =
      mentions(answer.stop_reason, {"length", "max_tokens", "max_output_tokens", "model_context_window_exceeded"});
  return {cut ? ModelReply::Ending::kTruncated : ModelReply::Ending::kComplete, std::move(answer.text)};
}

std::int64_t tokens_of(const HttpRequest& request, const Answer& answer) {
  if (answer.input_tokens == 0 && !answer.complete && answer.text.empty() && answer.thinking.empty()) return 0;
  const auto estimate = [](const std::string& text) { return static_cast<std::int64_t>(text.size() / kBytesPerToken); };
  const bool output_counted = answer.complete && answer.output_tokens > 0;
  return (answer.input_tokens > 0 ? answer.input_tokens : estimate(request.body)) +
         (output_counted ? answer.output_tokens : estimate(answer.text + answer.thinking));
}

}  // namespace

ModelClient::ModelClient(Endpoint endpoint, Pause pause)
    : endpoint_(std::move(endpoint)), pause_(pause ? std::move(pause) : sleep_for), jitter_(std::random_device()()) {
  if (endpoint_.api_key_env.empty()) return;
  key_ = trim(current_environment()[endpoint_.api_key_env]);
  require(!key_.empty(), "the environment variable {}, which should hold the key, is not set", endpoint_.api_key_env);
  require(key_.find_first_of("\r\n") == std::string::npos, "the key in {} has several lines", endpoint_.api_key_env);
}

ModelReply ModelClient::complete(const Prompt& prompt, const Spend& spend, const Secrets& secrets,
                                 const std::stop_token& stop) {
  for (int failures = 0;;) {
    const HttpRequest request = make_request(endpoint_, dialect_, key_, prompt);
    const HttpResponse response = http_post(request, stop);
    Answer answer = read_answer(response.body);
    spend(tokens_of(request, answer));
    if (response.status == 200 && answer.complete && !answer.failed) return reply_in(std::move(answer));
    if (is_overflow(response, answer)) return {ModelReply::Ending::kOverflow, ""};
    if (adapt_to(answer)) continue;
    const std::string advice = header_of(response, "x-should-retry");  // the SDKs put it before the status
    if (advice != "true" && is_final(response, answer)) throw FinalFault(describe(response, answer, secrets));
    const bool may_pass = advice == "true" || (advice != "false" && !is_bad_request(response, answer));
    if (!may_pass || failures == endpoint_.retries || !pause_(delay_after(response, failures), stop)) {
      fail(ErrorKind::kDevice, "{} (try {})", describe(response, answer, secrets), failures + 1);
    }
    ++failures;
  }
}

bool ModelClient::adapt_to(const Answer& answer) {
  if (endpoint_.api != Endpoint::Api::kOpenAi) return false;
  if (contains(answer.error_message, "max_completion_tokens"))
    return !std::exchange(dialect_.max_completion_tokens, true);
  return contains(answer.error_message, "stream_options") && std::exchange(dialect_.stream_options, false);
}

double ModelClient::delay_after(const HttpResponse& response, int failures) {
  const double asked = asked_delay(response);
  if (asked > 0) return std::min(asked, kLongestAskedDelay);
  return std::min(std::ldexp(kFirstDelay, failures), kLongestDelay) *
         std::uniform_real_distribution(0.75, 1.0)(jitter_);
}

std::string ModelClient::describe(const HttpResponse& response, const Answer& answer, const Secrets& secrets) const {
  std::string cause = answer.failed ? answer.error_type + ": " + answer.error_message : response.failure;
  if (cause.empty()) {
    // A proxy's own page may repeat the whole request.
    const bool echoes = contains(response.body, "\"model\"");
    cause = response.status == 200 ? "the reply broke off, or is not of this API"
            : echoes               ? "an echo of the request"
                                   : trim(response.body);
  }
  cause = secrets.redact(cause);  // some servers quote the key that they refuse
  const std::string status = response.status == 0 ? "did not answer" : fmt::format("answered {}", response.status);
  return fmt::format("{} {}: {}", endpoint_.url, status, cause.substr(0, kQuotedBytes));
}

}  // namespace wd::forge
