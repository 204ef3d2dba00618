#include "run_input.h"

#include <algorithm>
#include <cstdint>
#include <span>

#include "base/error.h"
#include "checkpoint/view.h"

namespace wd::cli {
namespace {

using checkpoint::Array;
using checkpoint::Dtype;
using checkpoint::Tensor;

void require_of(const Tensor& tensor, bool holds, const std::string& need) {
  if (!holds) fail(ErrorKind::kBadFile, "{}; it must be {}", tensor.description(), need);
}

void read_floats(const Tensor& tensor, const Array& to) {
  require_of(tensor, checkpoint::is_float(tensor.dtype), "BF16, F16 or F32");
  checkpoint::read_view(checkpoint::whole(tensor), to.dtype(), to.data());
}

void read_ids(const Tensor& tensor, const Array& to) {
  require_of(tensor, tensor.dtype == Dtype::kI32 || tensor.dtype == Dtype::kI64, "I32 or I64");
  if (tensor.dtype == Dtype::kI64) {
    checkpoint::read_view(checkpoint::whole(tensor), Dtype::kI64, to.data());
    return;
  }
  std::vector<int32_t> narrow(static_cast<size_t>(checkpoint::count_of(tensor.shape)));
  checkpoint::read_view(checkpoint::whole(tensor), Dtype::kI32, narrow.data());
  std::ranges::copy(narrow, reinterpret_cast<int64_t*>(to.data()));
}

Routing read_routing(const checkpoint::SafetensorsFile& file, int64_t tokens) {
  const Tensor& ids = file.get("topk_ids");
  const Tensor& weights = file.get("topk_weights");
  require_of(ids, ids.shape.size() == 2 && ids.shape[0] == tokens && ids.shape[1] >= 1 && ids.shape[1] <= WD_MAX_TOP_K,
             fmt::format("[{}, k], with k from 1 to {}", tokens, int{WD_MAX_TOP_K}));
  require_of(weights, weights.shape == ids.shape, checkpoint::to_text(ids.shape) + ", like topk_ids");
  Routing routing(tokens, ids.shape[1]);
  read_ids(ids, routing.ids);
  read_floats(weights, routing.weights);
  return routing;
}

}  // namespace

RunInput read_input(const std::filesystem::path& path, const checkpoint::Model& model,
                    const checkpoint::MoeLayer& layer) {
  const checkpoint::SafetensorsFile file(path);
  const Tensor& states = file.get("hidden_states");
  require_of(states, states.shape.size() == 2 && states.shape[1] == model.experts.hidden,
             fmt::format("[tokens, {}]", model.experts.hidden));
  require_of(states, checkpoint::is_float(states.dtype), "BF16, F16 or F32");
  RunInput input{.hidden_states = Array(states.name, Dtype::kBF16, states.shape), .routing = {}, .notices = {}};
  read_floats(states, input.hidden_states);
  if (states.dtype != Dtype::kBF16) {
    input.notices.push_back(fmt::format("{} hidden_states were rounded to BF16", states.dtype_name));
  }

  if (file.find("topk_ids") == nullptr && file.find("topk_weights") == nullptr) {
    if (layer.has_router) return input;
    fail(ErrorKind::kBadFile, "{}: topk_ids and topk_weights are needed: layer {} of {} is not routed by hidden_states",
         file.name(), layer.index, model.family_name);
  }
  input.routing.emplace(read_routing(file, states.shape[0]));
  return input;
}

// -1 is how engines mark padding. Any other id out of range is more likely a mistake.
void note_stray_ids(RunInput& input, int experts) {
  if (!input.routing) return;
  const Array& ids = input.routing->ids;
  const std::span values(reinterpret_cast<const int64_t*>(ids.data()), ids.bytes() / sizeof(int64_t));
  const int64_t strays = std::ranges::count_if(values, [&](int64_t id) { return id < -1 || id >= experts; });
  if (strays > 0) {
    input.notices.push_back(fmt::format("{} of topk_ids are outside 0 to {}, and were skipped", strays, experts - 1));
  }
}

}  // namespace wd::cli
