#include "checkpoint/plan.h"

#include <algorithm>
#include <array>
#include <optional>
#include <string_view>
#include <utility>

#include "base/error.h"
#include "checkpoint/family.h"
#include "checkpoint/plan_experts.h"
#include "checkpoint/quantization.h"

namespace wd::checkpoint {
namespace {

constexpr std::array<std::string_view, 2> kHashRouterNames = {"gate.weight", "gate.tid2eid"};
constexpr std::string_view kWeightEnding = ".weight";

// The scales of the attention's cache are kept among the tensors of its projections.
constexpr std::array<std::string_view, 5> kCacheScales = {".k_scale", ".v_scale", ".q_scale", ".k_bias", ".v_bias"};

MatrixRequest request_for(const Model& model, std::string name, Declared declared) {
  MatrixRequest request;
  request.name = std::move(name);
  request.declared = std::move(declared);
  request.gptq_zeros = model.formats->gptq_zeros();
  request.quark_integers = model.formats->quark_integers();
  return request;
}

MatrixRequest request_for(const Model& model, const std::string& name) {
  return request_for(model, name, model.formats->of(std::array{name}));
}

// Tensors of a method that is not known are tried. If they fail, the method is the cause.
template <class Attempt>
auto blaming(const std::string& doubt, const Attempt& attempt) {
  try {
    return attempt();
  } catch (const Error& error) {
    if (doubt.empty()) throw;
    fail(ErrorKind::kUnsupported, "{}, and {}", doubt, error.what());
  }
}

class LayerPlanner {
 public:
  LayerPlanner(const Model& model, Checkpoint& checkpoint, const MoeLayer& configured)
      : model_(model),
        family_(*model.family),
        configured_(configured),
        sites_(sites_of(family_, configured.index)),
        sources_(checkpoint) {
    plan_.layer = configured;
    const auto found = std::ranges::find_if(sites_, [&](const Site& site) { return checkpoint.has_any(site.block); });
    site_ = found == sites_.end() ? sites_.front() : *found;
    std::erase_if(sites_, [&](const Site& site) { return site.layer != site_.layer; });
    for (const Site& site : sites_) {
      if (!site.shared.empty() && checkpoint.has_any(site.shared)) site_.shared = site.shared;
    }
  }

  // The start of the names that must all be understood.
  [[nodiscard]] const std::string& scope() const { return model_.experts_only ? site_.experts : site_.block; }

  LayerPlan plan() && {
    if (configured_.has_router) add_router();
    add_routed();
    if (configured_.shared.count != 0) add_shared();
    if (!configured_.has_router && !model_.experts_only) sources_.ignore(site_.block, kHashRouterNames);
    sources_.check_all_taken(scope());
    plan_.sources = sources_.names();
    note_rounding();
    return std::move(plan_);
  }

 private:
  void note(const char* part, const std::string& text) {
    plan_.notices.push_back(fmt::format("layer {}'s {} {}", configured_.index, part, text));
  }

  // `dtype` is what to convert it to, if anything.
  void add_floats(const Tensor& tensor, std::string name, const Shape& shape,
                  std::optional<Dtype> dtype = std::nullopt) {
    if (!is_float(tensor.dtype)) fail(ErrorKind::kUnsupported, "{}; it must be BF16, F16 or F32", tensor.description());
    if (!Placement{}.view(tensor, shape.front(), count_of(shape) / shape.front())) {
      fail(ErrorKind::kBadFile, "{}; its block needs {}", tensor.description(), to_text(shape));
    }
    const Dtype read_as = dtype.value_or(tensor.dtype);
    plan_.arrays.push_back({std::move(name), read_as, shape, {{whole(tensor), read_as}}, {}});
  }

  // The Linear module that has one of these weights, in any format. Its block is returned too.
  std::pair<std::string, std::string> find_linear(const Names& weights) {
    for (const Site& site : sites_) {
      for (const std::string_view name : weights) {
        const std::string module = site.block + std::string(name.substr(0, name.size() - kWeightEnding.size()));
        if (peek_codes(sources_, module) != nullptr) return {module, site.block};
      }
    }
    sources_.need(site_.block, weights);
    return {};
  }

  // Returns its bias, if it is quantised and has one.
  std::optional<Piece> add_linear(const char* part, MatrixRequest request, std::string name, const Shape& shape) {
    if (is_float(peek_codes(sources_, request.name)->dtype)) {
      add_floats(sources_.need(request.name, std::array{kWeightEnding}), std::move(name), shape);
      return std::nullopt;
    }
    request.rows = shape.size() == 1 ? 1 : shape.front();
    request.columns = shape.back();
    const StoredMatrix matrix = find_matrix(sources_, request);
    plan_.arrays.push_back({std::move(name), Dtype::kBF16, shape, {}, {matrix}});
    note(part, "is quantised, and is widened to BF16: " + bytes_text(2 * count_of(shape)));
    return matrix.pieces[kBias];
  }

  // The router has a row for each expert that the layer still has.
  void fit_count(const MatrixRequest& router) {
    const int64_t count = size_of_matrix(sources_, router)[0];
    if (count == configured_.experts.count) return;
    const int groups = std::max(model_.router.num_groups, 1);
    const int kept = groups == 1 ? 1 : model_.router.kept_groups;
    if (count > WD_MAX_EXPERTS || count % groups != 0 || count / groups * kept < configured_.top_k) {
      fail(ErrorKind::kBadFile, "{}; config.json has {} experts in {} groups, of which a token takes {}",
           peek_codes(sources_, router.name)->description(), configured_.experts.count, groups, configured_.top_k);
    }
    plan_.layer.experts.count = static_cast<int>(count);
    note("router", fmt::format("has {} experts, though the config says {}", count, configured_.experts.count));
  }

  void add_router() {
    const RouterRule& rule = family_.router;
    const auto [module, block] = find_linear(rule.weights);
    const MatrixRequest request = request_for(model_, module);
    fit_count(request);
    const int64_t experts = plan_.layer.experts.count;
    const std::optional<Piece> bias = add_linear("router", request, "router.weights", {experts, model_.router.hidden});
    const Tensor* selection = model_.has_selection_bias ? &sources_.need(block, rule.selection_bias) : nullptr;
    if (model_.has_logit_bias || (bias && bias->view.tensor != selection)) {
      const Tensor& tensor = bias ? *bias->view.tensor : sources_.need(block, rule.logit_bias);
      add_floats(tensor, "router.logit_bias", {experts}, Dtype::kF32);
    }
    if (selection != nullptr) add_floats(*selection, "router.selection_bias", {experts}, Dtype::kF32);
  }

  void note_departures(const char* part, const ExpertSet& set, const ExpertSet& configured, int64_t stored_bytes) {
    if (set.width != configured.width) {
      note(part, fmt::format("have {} neurons, though the config says {}", set.width, configured.width));
    }
    if (!set.widened.empty()) {
      const int64_t matrices = int64_t{model_.experts.activation == WD_RELU2 ? 2 : 3} * set.count;
      note(part, fmt::format("are widened to BF16, since no kernel takes {}: {} in place of {}", set.widened,
                             bytes_text(2 * matrices * set.width * model_.experts.hidden), bytes_text(stored_bytes)));
    } else if (set.quantization != configured.quantization && configured.doubt.empty() && configured.widened.empty()) {
      note(part, fmt::format("are stored as {}, though the config says {}", to_text(set.quantization),
                             to_text(configured.quantization)));
    }
  }

  void add_routed() {
    ExpertSet& set = plan_.layer.experts;
    MatrixRequest common = request_for(model_, "", model_.formats->of_experts(sites_));
    common.needs_bias = model_.has_expert_bias;
    const Naming naming =
        Naming::of_experts(sources_, site_, with_set(model_.experts, set), family_.interleaved, common);
    const int64_t bytes = add_experts(plan_, sources_, "experts", naming, common, *model_.formats, set);
    note_departures("experts", set, configured_.experts, bytes);
  }

  void add_shared() {
    ExpertSet& set = plan_.layer.shared;
    const MatrixRequest common = request_for(model_, "", model_.formats->of_shared(sites_));
    const Naming naming = Naming::of_shared(sources_, site_, with_set(model_.shared, set), common);
    const int64_t bytes = add_experts(plan_, sources_, "shared", naming, common, *model_.formats, set);
    note_departures("shared weights", set, configured_.shared, bytes);
    sources_.check_all_taken(site_.shared);

    const Shape row = {model_.shared.hidden};
    if (model_.averages_shared)
      plan_.arrays.push_back({"shared_gate", Dtype::kBF16, row, {}, {}});  // sigmoid(0) is 1/2
    if (!model_.has_shared_gate) return;
    const MatrixRequest gate = request_for(model_, find_linear({family_.shared.gate}).first);
    if (const std::optional<Piece> bias = add_linear("shared gate", gate, "shared_gate", row)) {
      if (bias->words().front() != 0) fail(ErrorKind::kUnsupported, "{}, and not 0", bias->view.tensor->description());
    }
  }

  void note_rounding() {
    for (const ArrayPlan& array : plan_.arrays) {
      for (const Piece& piece : array.pieces) {
        if (piece.read_as != Dtype::kBF16 || piece.view.tensor->dtype == Dtype::kBF16) continue;
        plan_.notices.push_back(fmt::format("{} weights were rounded to BF16", piece.view.tensor->dtype_name));
        return;
      }
    }
  }

  const Model& model_;
  const Family& family_;
  const MoeLayer& configured_;
  std::vector<Site> sites_;  // under the prefix that the checkpoint uses
  Site site_;
  Sources sources_;
  LayerPlan plan_;
};

}  // namespace

LayerPlan plan_layer(const Model& model, Checkpoint& checkpoint, int layer) {
  const MoeLayer& configured = model.moe_layer(layer);
  return blaming(configured.experts.doubt.empty() ? configured.shared.doubt : configured.experts.doubt,
                 [&] { return LayerPlanner(model, checkpoint, configured).plan(); });
}

Plan plan_matrix(const Model& model, Checkpoint& checkpoint, const std::string& name) {
  MatrixRequest request = request_for(model, name);
  return blaming(request.declared.doubt, [&] {
    Sources sources(checkpoint);
    const Shape size = size_of_matrix(sources, request);
    request.rows = size[0];
    request.columns = size[1];
    Plan plan;
    plan.arrays.push_back({"weights", Dtype::kBF16, size, {}, {find_matrix(sources, request)}});
    sources.ignore(name, kCacheScales);
    sources.check_all_taken(name + ".");
    plan.sources = sources.names();
    return plan;
  });
}

bool has_layer(const Model& model, Checkpoint& checkpoint, int layer) {
  return checkpoint.has_files_for(LayerPlanner(model, checkpoint, model.moe_layer(layer)).scope());
}

std::string bytes_text(int64_t bytes) {
  const auto value = static_cast<double>(bytes);
  return bytes < 1'000'000 ? fmt::format("{:.1f} kB", value / 1e3) : fmt::format("{:.1f} MB", value / 1e6);
}

}  // namespace wd::checkpoint
