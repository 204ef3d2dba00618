#pragma once

#include "moe/views.h"

namespace wd {

// Runs steps in the order given. A back end lives for one call.
class Backend {
 public:
  Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  virtual void convert(const ConvertStep& step) = 0;
  virtual void linear(const LinearStep& step) = 0;
  virtual void select(const SelectStep& step) = 0;
  virtual void experts(const ExpertsStep& step) = 0;
};

}  // namespace wd
