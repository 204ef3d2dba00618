#pragma once

#include <cstdint>
#include <functional>
#include <random>
#include <stop_token>
#include <string>

#include "forge/campaign/model/wire.h"
#include "forge/campaign/secrets.h"

namespace wd::forge {

// Source code runs to about three bytes a token. This sizes prompts, and stands in for counts that a server omits.
inline constexpr std::size_t kBytesPerToken = 3;

struct ModelReply {
  enum class Ending : std::uint8_t {
    kComplete,
    kTruncated,  // at a token limit
    kRefused,    // the text says why
    kOverflow,   // the prompt is too long for the model
  };
  Ending ending = Ending::kComplete;
  std::string text;
};

class ModelClient {
 public:
  using Spend = std::function<void(std::int64_t tokens)>;
  using Pause = std::function<bool(double seconds, const std::stop_token&)>;

  // Throws wd::Error if the key's variable is not set. `pause` waits between tries; by default it sleeps.
  explicit ModelClient(Endpoint endpoint, Pause pause = {});

  // Retries what may pass. Throws FinalFault for what never will, and wd::Error when the retries run out.
  ModelReply complete(const Prompt& prompt, const Spend& spend, const Secrets& secrets, const std::stop_token& stop);

 private:
  bool adapt_to(const Answer& answer);
  double delay_after(const HttpResponse& response, int failures);
  [[nodiscard]] std::string describe(const HttpResponse& response, const Answer& answer, const Secrets& secrets) const;

  Endpoint endpoint_;
  Pause pause_;
  std::string key_;
  Dialect dialect_;
  std::minstd_rand jitter_;
};

}  // namespace wd::forge
