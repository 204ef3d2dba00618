#include "forge/campaign/model/http.h"

#include <curl/curl.h>
#include <dlfcn.h>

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

class Curl {
 public:
  static const Curl& get() {
    static const Curl curl;
    return curl;
  }

  decltype(&curl_easy_init) init = nullptr;
  decltype(&curl_easy_setopt) setopt = nullptr;
  decltype(&curl_easy_perform) perform = nullptr;
  decltype(&curl_easy_getinfo) getinfo = nullptr;
  decltype(&curl_easy_cleanup) cleanup = nullptr;
  decltype(&curl_slist_append) append = nullptr;
  decltype(&curl_slist_free_all) free_all = nullptr;

 private:
  Curl() {
    for (const char* name : {"libcurl.so.4", "libcurl-gnutls.so.4"}) {
      if (library_ == nullptr) library_ = dlopen(name, RTLD_NOW | RTLD_LOCAL);
    }
    if (library_ == nullptr) fail(ErrorKind::kUnsupported, "a model worker needs libcurl.so.4, which is not installed");
    decltype(&curl_global_init) global_init = nullptr;
    find(global_init, "curl_global_init");
    find(init, "curl_easy_init");
    find(setopt, "curl_easy_setopt");
    find(perform, "curl_easy_perform");
    find(getinfo, "curl_easy_getinfo");
    find(cleanup, "curl_easy_cleanup");
    find(append, "curl_slist_append");
    find(free_all, "curl_slist_free_all");
    require(global_init(CURL_GLOBAL_DEFAULT) == CURLE_OK, "libcurl could not start");
  }

  template <class Function>
  void find(Function& function, const char* name) const {
    function = reinterpret_cast<Function>(dlsym(library_, name));
    if (function == nullptr) fail(ErrorKind::kUnsupported, "libcurl has no {}", name);
  }

  void* library_ = nullptr;
};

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

void load_http_library() { Curl::get(); }

HttpResponse http_post(const HttpRequest& request, const std::stop_token& stop) {
  const Curl& curl = Curl::get();
  // An empty Expect spares a round trip before a long body.
  const std::unique_ptr<curl_slist, decltype(curl.free_all)> headers(curl.append(nullptr, "Expect:"), curl.free_all);
  Transfer transfer{request, stop, {}};
  std::array<char, CURL_ERROR_SIZE> message = {};
  const std::unique_ptr<CURL, decltype(curl.cleanup)> handle(curl.init(), curl.cleanup);
  require(headers && handle, "libcurl is out of memory");
  for (const std::string& header : request.headers) curl.append(headers.get(), header.c_str());
  const auto set = [&](CURLoption option, auto value) { curl.setopt(handle.get(), option, value); };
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
  const CURLcode code = curl.perform(handle.get());
  long status = 0;
  curl.getinfo(handle.get(), CURLINFO_RESPONSE_CODE, &status);
  transfer.response.status = static_cast<int>(status);
  if (code != CURLE_OK && transfer.response.failure.empty()) {
    transfer.response.failure = fmt::format("{} (curl error {})", message.data(), static_cast<int>(code));
  }
  return std::move(transfer.response);
}

}  // namespace wd::forge
