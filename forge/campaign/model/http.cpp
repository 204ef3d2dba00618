#include "forge/campaign/model/http.h"

#include <curl/curl.h>

#include <algorithm>
#include <array>
#include <memory>

#include "base/error.h"
#include "forge/campaign/threads.h"
#include "forge/system/text.h"

namespace wd::forge {
namespace {

constexpr std::size_t kMaxBodyBytes = std::size_t{128} << 20;
constexpr long kConnectSeconds = 30;

struct Transfer {
  const HttpRequest& request;
  const std::stop_token& stop;
  HttpResponse response;
  Clock::time_point heard_at = Clock::now();

  static std::size_t on_body(char* bytes, std::size_t /*one*/, std::size_t count, void* self) {
    auto& transfer = *static_cast<Transfer*>(self);
    transfer.heard_at = Clock::now();
    transfer.response.body.append(bytes, count);
    if (transfer.response.body.size() <= kMaxBodyBytes) return count;
    transfer.response.failure = fmt::format("the answer is over the limit of {} bytes", kMaxBodyBytes);
    return 0;
  }

  static std::size_t on_header(char* bytes, std::size_t /*one*/, std::size_t count, void* self) {
    const std::string_view line(bytes, count);
    const std::size_t colon = line.find(':');
    if (colon == std::string_view::npos) return count;
    std::string name(line.substr(0, colon));
    std::ranges::transform(name, name.begin(), [](unsigned char c) { return std::tolower(c); });
    static_cast<Transfer*>(self)->response.headers[name] = trim(line.substr(colon + 1));
    return count;
  }

  // libcurl calls this at least once a second.
  static int on_progress(void* self, curl_off_t /*due*/, curl_off_t /*got*/, curl_off_t /*owed*/, curl_off_t /*sent*/) {
    auto& transfer = *static_cast<Transfer*>(self);
    if (transfer.stop.stop_requested()) transfer.response.failure = "stopped";
    if (seconds_since(transfer.heard_at) > transfer.request.silence_seconds) {
      transfer.response.failure = fmt::format("nothing came for {:g} seconds", transfer.request.silence_seconds);
    }
    return transfer.response.failure.empty() ? 0 : 1;
  }
};

}  // namespace

HttpResponse http_post(const HttpRequest& request, const std::stop_token& stop) {
  static const bool started = curl_global_init(CURL_GLOBAL_DEFAULT) == CURLE_OK;
  // An empty Expect spares a round trip before a long body.
  const std::unique_ptr<curl_slist, void (*)(curl_slist*)> headers(curl_slist_append(nullptr, "Expect:"),
                                                                   curl_slist_free_all);
  Transfer transfer{request, stop, {}};
  std::array<char, CURL_ERROR_SIZE> message = {};
  const std::unique_ptr<CURL, void (*)(CURL*)> handle(curl_easy_init(), curl_easy_cleanup);
  require(started && headers && handle, "libcurl could not start");
  for (const std::string& header : request.headers) curl_slist_append(headers.get(), header.c_str());
  const auto set = [&](CURLoption option, auto value) { curl_easy_setopt(handle.get(), option, value); };
  set(CURLOPT_URL, request.url.c_str());
  set(CURLOPT_HTTPHEADER, headers.get());
  set(CURLOPT_POSTFIELDSIZE_LARGE, static_cast<curl_off_t>(request.body.size()));
  set(CURLOPT_POSTFIELDS, request.body.data());
  set(CURLOPT_USERAGENT, "warpforge");
  set(CURLOPT_NOSIGNAL, 1L);
  set(CURLOPT_TCP_KEEPALIVE, 1L);
  set(CURLOPT_CONNECTTIMEOUT, kConnectSeconds);
  set(CURLOPT_ERRORBUFFER, message.data());
  set(CURLOPT_WRITEFUNCTION, &Transfer::on_body);
  set(CURLOPT_WRITEDATA, &transfer);
  set(CURLOPT_HEADERFUNCTION, &Transfer::on_header);
  set(CURLOPT_HEADERDATA, &transfer);
  set(CURLOPT_XFERINFOFUNCTION, &Transfer::on_progress);
  set(CURLOPT_XFERINFODATA, &transfer);
  set(CURLOPT_NOPROGRESS, 0L);
  const CURLcode code = curl_easy_perform(handle.get());
  long status = 0;
  curl_easy_getinfo(handle.get(), CURLINFO_RESPONSE_CODE, &status);
  transfer.response.status = static_cast<int>(status);
  if (code != CURLE_OK && transfer.response.failure.empty()) {
    transfer.response.failure = fmt::format("{} (curl error {})", message.data(), static_cast<int>(code));
  }
  return std::move(transfer.response);
}

}  // namespace wd::forge
