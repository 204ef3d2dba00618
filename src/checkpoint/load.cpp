#include "checkpoint/load.h"

#include <algorithm>
#include <string_view>

#include "base/error.h"

namespace wd::checkpoint {
namespace {

constexpr uint32_t kSymmetricZeroPoints = 0x88888888U;

void read_piece(const Piece& piece, void* to) {
  read_view(piece.view, piece.read_as, to);
  if (piece.repack != nullptr) piece.repack(to, piece.view.rows, piece.view.columns);
}

void check(const Redundancy& redundancy) {
  const View& view = redundancy.piece.view;
  std::vector<uint32_t> words(static_cast<size_t>(view.rows * view.columns));
  read_piece(redundancy.piece, words.data());
  if (redundancy.kind == Redundancy::Kind::kSymmetricZeroPoints) {
    if (std::ranges::all_of(words, [](uint32_t word) { return word == kSymmetricZeroPoints; })) return;
    fail(ErrorKind::kBadFile, "{}, with zero points other than 8; check sym and checkpoint_format in config.json",
         view.tensor->description());
  }
  for (size_t column = 0; column < words.size(); ++column) {
    if (words[column] == column / static_cast<size_t>(redundancy.group)) continue;
    fail(ErrorKind::kUnsupported,
         "{}, and puts column {} in group {}; weights reordered by activation are not supported",
         view.tensor->description(), column, static_cast<int32_t>(words[column]));
  }
}

// An array's address and type; null and 0 where there is no such array.
struct Found {
  const void* data = nullptr;
  int32_t dtype = WD_DTYPE_DEFAULT;

  [[nodiscard]] const float* floats() const { return static_cast<const float*>(data); }
};

Found find(std::span<const Array> arrays, std::string_view name, const AddressOf& address_of) {
  const auto array = std::ranges::find(arrays, name, &Array::name);
  return array == arrays.end() ? Found{} : Found{address_of(*array), public_dtype(array->dtype())};
}

void bind_experts(wd_experts& experts, std::array<wd_projection, 3>& projections, std::span<const Array> arrays,
                  const std::string& owner, const AddressOf& address_of) {
  const auto bound = [&](wd_projection& projection, const char* name) -> const wd_projection* {
    projection = bind_projection(arrays, owner + name, address_of);
    return projection.weights == nullptr ? nullptr : &projection;
  };
  experts.gate = bound(projections[0], ".gate");
  experts.up = bound(projections[1], ".up");
  experts.down = bound(projections[2], ".down");
}

void bind_router(wd_router& router, std::span<const Array> arrays, const AddressOf& address_of) {
  const Found weights = find(arrays, "router.weights", address_of);
  router.weights = weights.data;
  router.dtype = weights.dtype;
  if (weights.data != nullptr && router.logit_dtype != WD_F32) router.logit_dtype = weights.dtype;
  router.logit_bias = find(arrays, "router.logit_bias", address_of).floats();
  router.selection_bias = find(arrays, "router.selection_bias", address_of).floats();
}

}  // namespace

std::vector<Array> load_arrays(const Plan& plan) {
  for (const Redundancy& redundancy : plan.redundancies) check(redundancy);
  std::vector<Array> arrays;
  for (const ArrayPlan& planned : plan.arrays) {
    const Array& array = arrays.emplace_back(planned.name, planned.dtype, planned.shape);
    const size_t piece_bytes = array.bytes() / planned.pieces.size();
    for (size_t index = 0; index < planned.pieces.size(); ++index) {
      read_piece(planned.pieces[index], array.data() + index * piece_bytes);
    }
  }
  return arrays;
}

const void* host_address(const Array& array) { return array.data(); }

wd_projection bind_projection(std::span<const Array> arrays, const std::string& owner, const AddressOf& address_of) {
  const auto part = [&](Role role) { return find(arrays, owner + "." + kRoleNames.at(role), address_of); };
  const Found scales = part(kScales);
  const Found bias = part(kBias);
  wd_projection projection{};
  projection.size = sizeof projection;
  projection.weights = part(kWeights).data;
  projection.scales = scales.data;
  projection.scale_dtype = scales.dtype;
  projection.zero_points = part(kZeroPoints).data;
  projection.global_scales = part(kGlobalScales).floats();
  projection.bias = bias.data;
  projection.bias_dtype = bias.dtype;
  return projection;
}

BoundBlock::BoundBlock(const Model& model, const MoeLayer& layer, std::span<const Array> arrays,
                       const AddressOf& address_of)
    : router_(model.router), experts_(model.experts), shared_(model.shared) {
  set_format(experts_, layer.experts);
  set_format(shared_, layer.shared);
  bind_router(router_, arrays, address_of);
  bind_experts(experts_, expert_projections_, arrays, "experts", address_of);
  bind_experts(shared_, shared_projections_, arrays, "shared", address_of);
  const Found gate = find(arrays, "shared_gate", address_of);
  block_.size = sizeof block_;
  block_.router = layer.has_router ? &router_ : nullptr;
  block_.experts = &experts_;
  block_.shared = shared_.num_experts == 0 ? nullptr : &shared_;
  block_.shared_gate = gate.data;
  block_.shared_gate_dtype = gate.dtype;
}

}  // namespace wd::checkpoint
