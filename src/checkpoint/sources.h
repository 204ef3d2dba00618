// The tensors that one load consumes, so that any it does not understand can be named instead of dropped.
#pragma once

#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/checkpoint.h"

namespace wd::checkpoint {

class Sources {
 public:
  using Endings = std::span<const std::string_view>;

  explicit Sources(Checkpoint& checkpoint) : checkpoint_(&checkpoint) {}

  [[nodiscard]] const Checkpoint& checkpoint() const { return *checkpoint_; }

  // The first tensor that is named `start` and then one of `endings`.
  const Tensor* peek(const std::string& start, Endings endings);
  const Tensor* take(const std::string& start, Endings endings);
  const Tensor& need(const std::string& start, Endings endings);
  void ignore(const std::string& start, Endings endings);

  void check_all_taken(std::string_view prefix) const;
  [[nodiscard]] std::vector<std::string> names() const { return {taken_.begin(), taken_.end()}; }

 private:
  Checkpoint* checkpoint_;
  std::set<std::string, std::less<>> taken_;
};

}  // namespace wd::checkpoint
