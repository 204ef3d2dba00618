#include "checkpoint/plan_experts.h"

#include <algorithm>
#include <array>
#include <optional>
#include <utility>
#include <vector>

#include "base/error.h"
#include "checkpoint/quantization.h"
#include "format/formats.h"

namespace wd::checkpoint {
namespace {

using Matrices = std::vector<StoredMatrix>;  // of one projection, by expert

Matrices find_projection(Sources& sources, const Naming& naming, Projection projection, MatrixRequest request,
                         const QuantizationConfig& formats) {
  naming.locate(projection, 0, request);
  const Declared own = formats.of(std::array{request.name});
  if (own.quantization.format != WD_FORMAT_BF16 && request.declared.quantization.format != WD_FORMAT_BF16) {
    request.declared = own;
  }
  Matrices matrices;
  for (int expert = 0; expert < naming.sizes().num_experts; ++expert) {
    naming.locate(projection, expert, request);
    matrices.push_back(find_matrix(sources, request));
  }
  return matrices;
}

// Whether one scale covers the same weights in both. In a small matrix, formats that differ by name may not.
bool has_blocks_of(const StoredMatrix& matrix, const Quantization& quantization) {
  if (matrix.quantization == quantization) return true;
  const FormatInfo& own = format_info(matrix.quantization.format);
  const FormatInfo& other = format_info(quantization.format);
  const auto inside = [&](ScaleBlock block) {
    return std::pair(std::min(block.rows, matrix.rows), std::min(block.columns, matrix.columns));
  };
  return own.bits == other.bits && own.scale_dtype == other.scale_dtype && own.zero_points == other.zero_points &&
         own.span != 0 &&
         inside(matrix.block) == inside({other.block_rows, block_columns(other, quantization.group_size)});
}

bool has_exponent_scales(const StoredMatrix& matrix) {
  const std::optional<Piece>& scales = matrix.pieces[kScales];
  return scales && !is_float(scales->read_as);
}

// Gives `set` the one format of all the matrices, or the reason for none.
void choose_format(ExpertSet& set, const std::vector<Matrices>& projections) {
  const auto every = [&](const auto& holds) {
    return std::ranges::all_of(projections, [&](const Matrices& some) { return std::ranges::all_of(some, holds); });
  };
  const StoredMatrix& first = projections.front().front();
  set.quantization = {};
  set.widened.clear();
  set.doubt.clear();
  const auto has_no_obstacle = [&](const StoredMatrix& matrix) { return (set.widened = matrix.obstacle).empty(); };
  if (!every(has_no_obstacle)) return;
  for (const Matrices& some : projections) {
    const Quantization& candidate = some.front().quantization;
    const auto fits = [&](const StoredMatrix& matrix) {
      if (has_blocks_of(matrix, candidate) && has_exponent_scales(matrix) == has_exponent_scales(first)) return true;
      if (set.widened.empty()) set.widened = to_text(first.quantization) + " beside " + to_text(matrix.quantization);
      return false;
    };
    if (!every(fits)) continue;
    set.quantization = candidate;
    set.widened.clear();
    return;
  }
}

// Nothing if the matrices have no such part.
void add_array(Plan& plan, const std::string& owner, Role role, const Matrices& matrices) {
  const StoredMatrix& first = matrices.front();
  ArrayPlan array{owner + "." + kRoleNames.at(role), Dtype::kOther, {}, {}, {}};
  for (const StoredMatrix& matrix : matrices) {
    const std::optional<Piece>& piece = matrix.pieces.at(role);
    if (piece.has_value() != first.pieces.at(role).has_value()) {
      fail(ErrorKind::kUnsupported, "{} differs from the first expert in its {}", matrix.name, kRoleNames.at(role));
    }
    if (piece) array.pieces.push_back(*piece);
  }
  if (array.pieces.empty()) return;

  array.dtype = array.pieces.front().read_as;
  if (is_float(array.dtype) &&
      std::ranges::any_of(array.pieces, [&](const Piece& piece) { return piece.read_as != array.dtype; })) {
    array.dtype = Dtype::kF32;
    for (Piece& piece : array.pieces) piece.read_as = Dtype::kF32;
  }
  array.shape = {std::ssize(matrices), array.pieces.front().view.rows, array.pieces.front().view.columns};
  if (role == kWeights && first.code != Code::kFloat) {
    array.dtype = Dtype::kU8;
    array.shape = {std::ssize(matrices), first.rows, first.columns * first.bits / 8};
  }
  if (role == kScales && array.dtype == Dtype::kU8) array.dtype = Dtype::kE8M0;
  if (role == kGlobalScales) array.shape.resize(1);
  if (role == kBias) array.shape.resize(2);
  plan.arrays.push_back(std::move(array));
}

int64_t stored_bytes(const Matrices& matrices) {
  int64_t bytes = 0;
  for (const StoredMatrix& matrix : matrices) {
    for (const std::optional<Piece>& piece : matrix.pieces) bytes += piece ? piece->bytes() : 0;
  }
  return bytes;
}

}  // namespace

Plan plan_as_stored(const StoredMatrix& matrix) {
  Plan plan;
  if (!matrix.obstacle.empty()) return plan;
  for (const Role role : {kWeights, kScales, kZeroPoints, kGlobalScales}) add_array(plan, "stored", role, {matrix});
  return plan;
}

int64_t add_experts(Plan& plan, Sources& sources, const std::string& owner, const Naming& naming,
                    const MatrixRequest& common, const QuantizationConfig& formats, ExpertSet& set) {
  std::vector<std::string> names;
  std::vector<Matrices> projections;
  for (const Projection projection : {Projection::kGate, Projection::kUp, Projection::kDown}) {
    if (projection == Projection::kGate && naming.sizes().activation == WD_RELU2) continue;
    names.push_back(owner + "." + name_of(projection));
    projections.push_back(find_projection(sources, naming, projection, common, formats));
  }
  set.width = naming.sizes().intermediate;
  choose_format(set, projections);

  int64_t bytes = 0;
  for (size_t index = 0; index < projections.size(); ++index) {
    const Matrices& matrices = projections[index];
    bytes += stored_bytes(matrices);
    if (set.widened.empty()) {
      for (const Role role : {kWeights, kScales, kZeroPoints, kGlobalScales})
        add_array(plan, names[index], role, matrices);
    } else {
      const Shape shape = {std::ssize(matrices), matrices.front().rows, matrices.front().columns};
      plan.arrays.push_back({names[index] + ".weights", Dtype::kBF16, shape, {}, matrices});
    }
    add_array(plan, names[index], kBias, matrices);
  }
  return bytes;
}

}  // namespace wd::checkpoint
