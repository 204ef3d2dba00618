// Reads references through torch.fx. They are downloaded code, so they run in a confined process, as for the judge.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <stop_token>
#include <string>

#include "forge/problem/json.h"
#include "forge/problem/problem.h"

namespace wd::forge {

class Reference;

// The process takes seconds to start, so problems share it, and traces are cached beside the builds. Threads may
// share a Tracer.
class Tracer {
 public:
  Tracer();
  Tracer(const Tracer&) = delete;
  Tracer& operator=(const Tracer&) = delete;
  ~Tracer();

  // The steps that runner/layout.py lists, unchecked. Throws wd::Error, saying why, if there are none.
  Field trace(const Problem& problem, const std::stop_token& stop = {});
  // Ends the process until it is needed again.
  void rest();

 private:
  std::string ask(const Json& request, const std::stop_token& stop);

  std::mutex mutex_;
  std::unique_ptr<Reference> reference_;
  std::map<std::string, std::string> answers_;  // by problem
};

}  // namespace wd::forge
