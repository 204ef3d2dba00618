#include "checkpoint/plan.h"

#include <algorithm>
#include <array>
#include <optional>
#include <string_view>
#include <utility>

#include "base/error.h"
#include "checkpoint/family.h"
#include "checkpoint/naming.h"
#include "format/formats.h"

namespace wd::checkpoint {
namespace {

constexpr std::array<std::string_view, 2> kHashRouterNames = {"gate.weight", "gate.tid2eid"};

ArrayPlan array_for(const std::string& owner, Role role, const StoredMatrix& matrix, const MatrixRequest& request,
                    const Piece& piece) {
  ArrayPlan array{owner + "." + kRoleNames.at(role), piece.read_as, {0, piece.view.rows, piece.view.columns}, {}};
  const int bits = format_info(matrix.quantization.format).bits;
  if (role == kWeights && bits != 16) {
    array.dtype = Dtype::kU8;
    array.shape = {0, request.rows, request.columns * bits / 8};
  }
  if (role == kScales && array.dtype == Dtype::kU8) array.dtype = Dtype::kE8M0;
  if (role == kGlobalScales) array.shape.resize(1);
  if (role == kBias) array.shape.resize(2);
  return array;
}

// What two matrices must have in common to be served by one kernel launch.
std::string layout_of(const StoredMatrix& matrix) {
  std::string layout = to_text(matrix.quantization);
  if (const auto& scales = matrix.pieces[kScales]) layout += fmt::format(" with {} scales", name_of(scales->read_as));
  return layout;
}

// Gathers the matrices of one projection, an expert at a time, into arrays.
class ProjectionPlanner {
 public:
  explicit ProjectionPlanner(std::string owner) : owner_(std::move(owner)) {}

  void add(const StoredMatrix& matrix, const MatrixRequest& request) {
    for (size_t role = 0; role < kRoles; ++role) {
      const std::optional<Piece>& piece = matrix.pieces.at(role);
      std::optional<ArrayPlan>& array = arrays_.at(role);
      if (piece && count_ == 0) array = array_for(owner_, static_cast<Role>(role), matrix, request, *piece);
      if (!piece && !array) continue;
      if (!piece || !array || (count_ > 0 && piece->read_as != array->pieces.front().read_as)) {
        fail(ErrorKind::kUnsupported, "{} differs from the first expert in its {}", request.name, kRoleNames.at(role));
      }
      array->pieces.push_back(*piece);
      ++array->shape[0];
    }
    redundancies_.insert(redundancies_.end(), matrix.redundancies.begin(), matrix.redundancies.end());
    ++count_;
  }

  void move_to(Plan& plan) {
    for (std::optional<ArrayPlan>& array : arrays_) {
      if (array) plan.arrays.push_back(std::move(*array));
    }
    plan.redundancies.insert(plan.redundancies.end(), redundancies_.begin(), redundancies_.end());
  }

 private:
  std::string owner_;
  int count_ = 0;
  std::array<std::optional<ArrayPlan>, kRoles> arrays_;
  std::vector<Redundancy> redundancies_;
};

// Returns the format that the tensors are in. `common` has what holds for all of them.
Quantization add_experts(Plan& plan, Sources& sources, const std::string& owner, const Naming& naming,
                         const wd_experts& sizes, MatrixRequest common) {
  std::string first_name;
  std::string first_layout;
  for (const Projection projection : {Projection::kGate, Projection::kUp, Projection::kDown}) {
    if (projection == Projection::kGate && sizes.activation == WD_RELU2) continue;
    ProjectionPlanner planner(owner + "." + name_of(projection));
    for (int expert = 0; expert < sizes.num_experts; ++expert) {
      MatrixRequest request = common;
      naming.locate(projection, expert, request);
      const StoredMatrix matrix = find_matrix(sources, request);
      if (first_name.empty()) {
        first_name = request.name;
        first_layout = layout_of(matrix);
        common.expected = matrix.quantization;
      } else if (layout_of(matrix) != first_layout) {
        fail(ErrorKind::kUnsupported, "{} is {}, but {} is {}; they must be alike", request.name, layout_of(matrix),
             first_name, first_layout);
      }
      planner.add(matrix, request);
    }
    planner.move_to(plan);
  }
  return common.expected;
}

// `dtype` is what to convert it to, if anything.
void add_float_array(Plan& plan, const Tensor& tensor, std::string name, const Shape& shape,
                     std::optional<Dtype> dtype = std::nullopt) {
  if (!is_float(tensor.dtype)) fail(ErrorKind::kUnsupported, "{}; it must be BF16, F16 or F32", tensor.description());
  if (!Placement{}.view(tensor, shape.front(), count_of(shape) / shape.front())) {
    fail(ErrorKind::kBadFile, "{}; config.json needs {}", tensor.description(), to_text(shape));
  }
  const Dtype read_as = dtype.value_or(tensor.dtype);
  plan.arrays.push_back({std::move(name), read_as, shape, {{whole(tensor), read_as}}});
}

void add_router(Plan& plan, Sources& sources, const Model& model, const Site& site) {
  const RouterRule& rule = model.family->router;
  const int64_t experts = model.router.num_experts;
  add_float_array(plan, sources.need(site.block, rule.weights), "router.weights", {experts, model.router.hidden});
  if (model.has_logit_bias) {
    add_float_array(plan, sources.need(site.block, rule.logit_bias), "router.logit_bias", {experts}, Dtype::kF32);
  }
  if (model.has_selection_bias) {
    add_float_array(plan, sources.need(site.block, rule.selection_bias), "router.selection_bias", {experts},
                    Dtype::kF32);
  }
}

void add_notices(LayerPlan& plan, const MoeLayer& configured) {
  const auto compare = [&](const char* owner, const Quantization& stored, const Quantization& expected) {
    if (stored == expected) return;
    plan.notices.push_back(fmt::format("the {} of layer {} are stored as {}, though the config says {}", owner,
                                       configured.index, to_text(stored), to_text(expected)));
  };
  compare("experts", plan.layer.experts, configured.experts);
  compare("shared weights", plan.layer.shared, configured.shared);
  for (const ArrayPlan& array : plan.arrays) {
    for (const Piece& piece : array.pieces) {
      if (piece.read_as != Dtype::kBF16 || piece.view.tensor->dtype == Dtype::kBF16) continue;
      plan.notices.push_back(fmt::format("{} weights were rounded to BF16", piece.view.tensor->dtype_name));
      return;
    }
  }
}

Site site_in(const Checkpoint& checkpoint, const Model& model, int layer) {
  const std::vector<Site> sites = sites_of(*model.family, layer);
  const auto found = std::ranges::find_if(sites, [&](const Site& site) { return checkpoint.has_any(site.block); });
  return found == sites.end() ? sites.front() : *found;
}

}  // namespace

LayerPlan plan_layer(const Model& model, Checkpoint& checkpoint, int layer) {
  const Family& family = *model.family;
  const MoeLayer& configured = model.moe_layer(layer);
  const Site site = site_in(checkpoint, model, layer);
  Sources sources(checkpoint);
  LayerPlan plan;
  plan.layer = configured;
  if (configured.has_router) add_router(plan, sources, model, site);

  MatrixRequest common;
  common.gptq_zeros = model.gptq_zeros;
  common.expected = configured.experts;
  common.needs_bias = model.has_expert_bias;
  plan.layer.experts =
      add_experts(plan, sources, "experts", Naming::of_experts(sources, site, model), model.experts, common);
  if (model.shared.num_experts != 0) {
    common.expected = configured.shared;
    plan.layer.shared =
        add_experts(plan, sources, "shared", Naming::of_shared(sources, site, model), model.shared, common);
    sources.check_all_taken(site.shared);
  }
  if (model.has_shared_gate) {
    add_float_array(plan, sources.need(site.block, std::array{family.shared.gate}), "shared_gate",
                    {model.shared.hidden});
  }
  if (!configured.has_router && !model.experts_only) sources.ignore(site.block, kHashRouterNames);
  sources.check_all_taken(model.experts_only ? site.experts : site.block);
  plan.sources = sources.names();
  add_notices(plan, configured);
  return plan;
}

MatrixPlan plan_matrix(const Model& model, Checkpoint& checkpoint, const std::string& name) {
  Sources sources(checkpoint);
  const Shape size = size_of_matrix(sources, name);
  MatrixRequest request;
  request.name = name;
  request.rows = size[0];
  request.columns = size[1];
  request.expected.group_size = model.experts.group_size;
  request.gptq_zeros = model.gptq_zeros;
  const StoredMatrix matrix = find_matrix(sources, request);
  sources.check_all_taken(name + ".pre_quant_scale");  // it would scale the input, which a matrix cannot express

  MatrixPlan plan;
  plan.quantization = matrix.quantization;
  plan.rows = request.rows;
  plan.columns = request.columns;
  ProjectionPlanner planner("matrix");
  planner.add(matrix, request);
  planner.move_to(plan);
  plan.sources = sources.names();
  return plan;
}

bool has_layer(const Model& model, const Checkpoint& checkpoint, int layer) {
  const Site site = site_in(checkpoint, model, layer);
  return checkpoint.has_files_for(model.experts_only ? site.experts : site.block);
}

}  // namespace wd::checkpoint
