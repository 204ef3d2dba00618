#include "checkpoint/sources.h"

#include "base/error.h"
#include "checkpoint/text.h"

namespace wd::checkpoint {

const Tensor* Sources::peek(const std::string& start, Endings endings) {
  for (const std::string_view ending : endings) {
    if (const Tensor* tensor = checkpoint_->find(std::string(start).append(ending))) return tensor;
  }
  return nullptr;
}

const Tensor* Sources::take(const std::string& start, Endings endings) {
  const Tensor* tensor = peek(start, endings);
  if (tensor != nullptr) taken_.insert(tensor->name);
  return tensor;
}

const Tensor& Sources::need(const std::string& start, Endings endings) {
  if (const Tensor* tensor = take(start, endings)) return *tensor;
  fail(ErrorKind::kBadFile, "{}: tensor {}{} is missing{}", checkpoint_->folder().string(), start, endings.front(),
       checkpoint_->empty() ? "; the folder has no safetensors file" : "");
}

void Sources::ignore(const std::string& start, Endings endings) {
  for (size_t index = 0; index < endings.size(); ++index) take(start, endings.subspan(index, 1));
}

void Sources::check_all_taken(std::string_view prefix) const {
  for (const std::string_view name : checkpoint_->names_under(prefix)) {
    if (taken_.contains(name)) continue;
    fail(ErrorKind::kUnsupported, "{}: tensor {} has no place in the module that config.json describes",
         checkpoint_->folder().string(), excerpt(name));
  }
}

}  // namespace wd::checkpoint
