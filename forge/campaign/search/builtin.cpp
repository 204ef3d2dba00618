#include "forge/campaign/search/builtin.h"

#include "base/error.h"
#include "forge/campaign/resources.h"
#include "forge/campaign/search/formula.h"
#include "forge/system/text.h"

namespace wd::forge {
namespace {

std::string_view template_for(const Formula& formula, Device device) {
  if (formula.left < 0) return formula.reductions.empty() ? "elementwise" : "row_norm";
  // Tensor cores would round float32 operands.
  return device == Device::kCuda && formula.dtype == DType::kFloat32 ? "gemm_float32" : "gemm";
}

}  // namespace

Solution builtin_template(const Definition& definition, const Field& trace, Device device) {
  const Formula formula = read_formula(definition, trace);
  const std::string extension = device == Device::kCuda ? ".cu" : ".cpp";
  const std::string name = std::string(template_for(formula, device)) + extension;
  std::string prelude = replace_all(std::string(resource("prelude" + extension)), "@TYPE@", name_of(formula.dtype));
  prelude = replace_all(prelude, "@FORMULA@\n", code_for(formula));
  return solution_from_source({name, replace_all(std::string(resource(name)), "@PRELUDE@\n", prelude)}, definition);
}

}  // namespace wd::forge
