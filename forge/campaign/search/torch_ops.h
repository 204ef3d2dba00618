// PyTorch's operations, applied to symbols: each adds its steps to a formula.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "forge/campaign/search/formula.h"

namespace wd::forge {

// What a Python expression stands for.
struct Symbol {
  enum class Kind : std::uint8_t { kNumber, kInput, kNode, kName, kTuple };
  Kind kind = Kind::kName;
  double number = 0;
  int index = 0;            // of the input or the node
  bool transposed = false;  // kInput
  std::string name;         // kName: "torch.float32", "None", or anything else that has no value here
  std::vector<Symbol> items;

  static Symbol of_number(double value);
  static Symbol of_name(std::string name);
  static Symbol of_tuple(std::vector<Symbol> items);
  static Symbol of(Kind kind, int index);
};

struct TorchCall {
  std::string function;           // without its module
  std::vector<Symbol> arguments;  // a method's object comes first
  std::map<std::string, Symbol> keywords;

  // Null if it is absent or None.
  [[nodiscard]] const Symbol* find(std::size_t position, const std::string& keyword) const;
  [[nodiscard]] const Symbol& get(std::size_t position, const std::string& keyword) const;
};

bool is_comparison(const std::string& operation);

// Everything here throws wd::Error for what a formula cannot hold.
class TorchOps {
 public:
  explicit TorchOps(const Definition& definition);

  Symbol binary(const std::string& operation, const Symbol& left, const Symbol& right);
  Symbol attribute(const Symbol& object, const std::string& name);
  Symbol call(const TorchCall& call);
  Formula finish(const Symbol& returned);

 private:
  using Dimensions = std::vector<std::string>;

  [[nodiscard]] Dimensions dimensions_of(const TensorSpec& tensor) const;
  int node_of(const Symbol& symbol);
  Symbol add(Node node);
  Symbol pointwise(const std::string& code, const std::vector<Symbol>& arguments);
  Symbol power(const Symbol& base, const Symbol& exponent);
  Symbol reduce(Node::Kind kind, const Symbol& operand);
  Symbol product(const Symbol& left, const Symbol& right);
  Symbol reduction_call(const TorchCall& call);
  Symbol normalise(const TorchCall& call, bool centred);
  Symbol clamp(const TorchCall& call);
  Symbol where(const TorchCall& call);
  Symbol composite_call(const TorchCall& call);
  void require_last_axis(const Symbol& axis) const;

  const Definition& definition_;
  Dimensions output_;
  Formula formula_;
};

}  // namespace wd::forge
