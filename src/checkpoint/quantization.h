// Which modules a quantization_config, or ModelOpt's hf_quant_config.json, speaks of.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/config.h"
#include "checkpoint/declared.h"
#include "checkpoint/family.h"
#include "checkpoint/module_pattern.h"

namespace wd::checkpoint {

class QuantizationConfig {
 public:
  // With none of them, everything is BF16. Throws for what would be decoded wrongly, with no tensor to show it.
  QuantizationConfig(const Config& config, const Config& modelopt_file, const Config& expert_dtype);

  // `names` are the ways in which one module may be named.
  [[nodiscard]] Declared of(std::span<const std::string> names) const;
  [[nodiscard]] Declared of_experts(std::span<const Site> sites) const;
  [[nodiscard]] Declared of_shared(std::span<const Site> sites) const;

  [[nodiscard]] GptqZeros gptq_zeros() const { return gptq_zeros_; }
  [[nodiscard]] QuarkIntegers quark_integers() const { return quark_integers_; }

 private:
  // A format is read only when a module asks for it: attention may well use one that the library lacks.
  using Reader = std::function<Declared()>;

  void add_method(const Config& config, const std::string& method);
  void add_compressed_tensors(const Config& config);
  void add_modelopt(const Config& config);
  void add_gptq(const Config& config);
  void add_auto_round(const Config& config);
  void add_quark(const Config& config);
  void add_rule(const std::string& pattern, const Config& source, Reader reader);
  [[nodiscard]] static Declared read(const Reader& reader);

  ModulePatterns ignored_;
  ModulePatterns targets_;  // selects among rules_
  std::vector<Reader> rules_;
  Reader otherwise_ = [] { return Declared{}; };
  Reader routed_;  // if set, for the routed experts, whatever the rest says
  GptqZeros gptq_zeros_ = GptqZeros::kUnknown;
  QuarkIntegers quark_integers_ = QuarkIntegers::kNone;
};

}  // namespace wd::checkpoint
