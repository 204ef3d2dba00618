// What a quantization_config, or ModelOpt's hf_quant_config.json, says of each module's weights.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/config.h"
#include "checkpoint/model.h"
#include "checkpoint/module_pattern.h"

namespace wd::checkpoint {

class QuantizationConfig {
 public:
  // An absent config leaves everything in BF16.
  explicit QuantizationConfig(const Config& config);

  // `names` are the ways in which one module may be named. Throws if its format is not supported.
  [[nodiscard]] Quantization of(std::span<const std::string> names) const;

  [[nodiscard]] GptqZeros gptq_zeros() const { return gptq_zeros_; }

 private:
  // A format is read only when a module asks for it: attention may well use one that the library lacks.
  using Reader = std::function<Quantization()>;

  void add_compressed_tensors(const Config& config);
  void add_modelopt(const Config& config);
  void add_gptq(const Config& config);

  ModulePatterns ignored_;
  ModulePatterns targets_;  // selects among rules_
  std::vector<Reader> rules_;
  Reader otherwise_ = [] { return Quantization{}; };
  GptqZeros gptq_zeros_ = GptqZeros::kUnknown;
};

}  // namespace wd::checkpoint
