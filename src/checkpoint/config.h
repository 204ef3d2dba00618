// A value in a config file, which may be absent. Errors name the file and the key.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace wd::checkpoint {

constexpr int64_t kMaxConfigBytes = int64_t{16} << 20;

class Config {
 public:
  Config() = default;
  static Config parse(std::string text, std::string file);

  Config operator[](std::string_view key) const;
  [[nodiscard]] bool present() const { return node_ != nullptr; }  // null counts as absent
  [[nodiscard]] Config otherwise(const Config& other) const { return present() ? *this : other; }

  [[nodiscard]] int integer(int lowest, int highest) const;
  [[nodiscard]] int integer_or(int absent, int lowest, int highest) const;
  [[nodiscard]] float positive_or(float absent) const;
  [[nodiscard]] float non_negative_or(float absent) const;
  [[nodiscard]] bool flag_or(bool absent) const;
  [[nodiscard]] bool is_text() const;
  [[nodiscard]] bool is_list() const;
  [[nodiscard]] std::string text() const;
  [[nodiscard]] std::string text_or(std::string_view absent) const;

  // The first of these keys that is present, or else the first.
  [[nodiscard]] Config any_of(std::span<const std::string_view> keys) const;

  // A layer's entry, where the value is a list with one for each layer. Otherwise the value itself.
  [[nodiscard]] Config for_layer(int layer) const;

  // Empty where the value is absent.
  [[nodiscard]] std::vector<Config> items() const;
  [[nodiscard]] std::vector<std::string> texts() const;
  [[nodiscard]] std::vector<std::string> keys() const;

  // Both throw "FILE: KEY is VALUE; REASON".
  [[noreturn]] void reject(std::string_view reason) const;
  [[noreturn]] void unsupported(std::string_view reason) const;

 private:
  struct Document;
  [[nodiscard]] Config child(const nlohmann::json* node, std::string path) const;
  [[nodiscard]] std::string message(std::string_view reason) const;

  std::shared_ptr<const Document> document_;
  const nlohmann::json* node_ = nullptr;
  std::string path_;
};

}  // namespace wd::checkpoint
