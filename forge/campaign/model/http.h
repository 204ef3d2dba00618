#pragma once

#include <map>
#include <stop_token>
#include <string>
#include <vector>

namespace wd::forge {

struct HttpRequest {
  std::string url;
  std::vector<std::string> headers;  // "Name: value"
  std::string body;
  double silence_seconds = 0;  // give up when no byte has come for this long
};

struct HttpResponse {
  int status = 0;
  std::map<std::string, std::string> headers;  // by lower-case name
  std::string body;                            // as much as arrived
  std::string failure;                         // why the exchange broke off; empty if it did not
};

// Follows no redirect, so a key goes only to the configured host.
HttpResponse http_post(const HttpRequest& request, const std::stop_token& stop);

}  // namespace wd::forge
