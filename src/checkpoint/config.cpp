#include "checkpoint/config.h"

#include <nlohmann/json.hpp>

#include <cmath>
#include <limits>
#include <utility>

#include "base/error.h"
#include "checkpoint/text.h"

namespace wd::checkpoint {

struct Config::Document {  // NOLINT(bugprone-exception-escape): json's destructor allocates
  std::string file;
  nlohmann::json root;
};

Config Config::parse(std::string text, std::string file) {
  if (std::cmp_greater(text.size(), kMaxConfigBytes)) {
    fail(ErrorKind::kBadFile, "{}: has {} bytes; the limit is {}", file, text.size(), kMaxConfigBytes);
  }
  const auto document = std::make_shared<Document>();
  document->file = std::move(file);
  try {
    document->root = nlohmann::json::parse(strict_json(std::move(text), document->file));
  } catch (const nlohmann::json::exception& error) {
    fail_as_invalid_json(document->file, error);
  }
  if (!document->root.is_object()) fail(ErrorKind::kBadFile, "{}: is not a JSON object", document->file);
  Config config;
  config.document_ = document;
  config.node_ = &document->root;
  return config;
}

Config Config::child(const nlohmann::json* node, std::string path) const {
  Config config;
  config.document_ = document_;
  config.node_ = node == nullptr || node->is_null() ? nullptr : node;
  config.path_ = std::move(path);
  return config;
}

Config Config::operator[](std::string_view key) const {
  std::string path = (path_.empty() ? "" : path_ + ".") + excerpt(key);
  if (!present()) return child(nullptr, std::move(path));
  if (!node_->is_object()) reject("it must be an object");
  const auto found = node_->find(std::string(key));
  return child(found == node_->end() ? nullptr : &*found, std::move(path));
}

int Config::integer(int lowest, int highest) const {
  const double value = present() && node_->is_number() ? node_->get<double>() : std::nan("");
  if (value >= lowest && value <= highest && value == std::floor(value)) return static_cast<int>(value);
  reject(fmt::format("it must be a whole number from {} to {}", lowest, highest));
}

int Config::integer_or(int absent, int lowest, int highest) const {
  return present() ? integer(lowest, highest) : absent;
}

float Config::positive_or(float absent) const {
  if (!present()) return absent;
  const double value = node_->is_number() ? node_->get<double>() : 0;
  if (value < std::numeric_limits<float>::min() || value > std::numeric_limits<float>::max()) {
    reject("it must be a positive number");
  }
  return static_cast<float>(value);
}

float Config::non_negative_or(float absent) const {
  return present() && node_->is_number() && node_->get<double>() == 0 ? 0 : positive_or(absent);
}

bool Config::flag_or(bool absent) const {
  if (!present()) return absent;
  if (node_->is_number()) return integer(0, 1) == 1;
  if (!node_->is_boolean()) reject("it must be true or false");
  return node_->get<bool>();
}

bool Config::is_text() const { return present() && node_->is_string(); }
bool Config::is_list() const { return present() && node_->is_array(); }

std::string Config::text() const {
  if (!is_text()) reject("it must be a string");
  return node_->get<std::string>();
}

std::string Config::text_or(std::string_view absent) const { return present() ? text() : std::string(absent); }

Config Config::any_of(std::span<const std::string_view> keys) const {
  for (const std::string_view key : keys) {
    if (Config value = (*this)[key]; value.present()) return value;
  }
  return (*this)[keys.front()];
}

Config Config::for_layer(int layer) const {
  if (!is_list()) return *this;
  if (std::cmp_greater_equal(layer, node_->size())) reject(fmt::format("it has no entry for layer {}", layer));
  return child(&(*node_)[static_cast<size_t>(layer)], fmt::format("{}[{}]", path_, layer));
}

std::vector<Config> Config::items() const {
  std::vector<Config> list;
  if (!present()) return list;
  if (!node_->is_array()) reject("it must be a list");
  for (const nlohmann::json& item : *node_) list.push_back(child(&item, fmt::format("{}[{}]", path_, list.size())));
  return list;
}

std::vector<std::string> Config::texts() const {
  std::vector<std::string> list;
  for (const Config& item : items()) list.push_back(item.text());
  return list;
}

std::vector<std::string> Config::keys() const {
  std::vector<std::string> list;
  if (!present()) return list;
  if (!node_->is_object()) reject("it must be an object");
  for (const auto& member : node_->items()) list.push_back(member.key());
  return list;
}

std::string Config::message(std::string_view reason) const {
  return fmt::format("{}: {} is {}; {}", document_ ? document_->file : "config", path_,
                     present() ? excerpt(node_->dump(-1, ' ', true)) : "missing", reason);
}

void Config::reject(std::string_view reason) const { throw Error(ErrorKind::kBadFile, message(reason)); }
void Config::unsupported(std::string_view reason) const { throw Error(ErrorKind::kUnsupported, message(reason)); }

}  // namespace wd::checkpoint
