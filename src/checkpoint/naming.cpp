#include "checkpoint/naming.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

namespace wd::checkpoint {
namespace {

using Kind = Naming::Scheme::Kind;

constexpr std::array<Naming::Scheme, 6> kExpertSchemes = {{
    {Kind::kNumbered, {"gate_proj", "up_proj", "down_proj"}},
    {Kind::kNumbered, {"w1", "w3", "w2"}},
    {Kind::kStacked, {"experts.gate_up_proj", "experts.gate_up_proj", "experts.down_proj"}},
    {Kind::kStacked, {"experts.gate_proj", "experts.up_proj", "experts.down_proj"}},
    {Kind::kStacked, {"gate_proj", "up_proj", "down_proj"}},
    {Kind::kStacked, {"input_linear", "input_linear", "output_linear"}},
}};

constexpr std::array<Naming::Scheme, 4> kSharedSchemes = {{
    {Kind::kSingle, {"gate_proj", "up_proj", "down_proj"}},
    {Kind::kSingle, {"w1", "w3", "w2"}},
    {Kind::kSingle, {"gate_up_proj", "gate_up_proj", "down_proj"}},
    {Kind::kSingle, {"input_linear", "input_linear", "output_linear"}},
}};

}  // namespace

const char* name_of(Projection projection) {
  constexpr std::array<const char*, 3> kNames = {"gate", "up", "down"};
  return kNames.at(static_cast<size_t>(projection));
}

// The scheme with the most tensors present wins, so that one which is missing is reported by its own name.
Naming::Naming(Sources& sources, std::string prefix, std::span<const Scheme> schemes, const wd_experts& sizes)
    : prefix_(std::move(prefix)), scheme_(schemes.front()), sizes_(sizes) {
  Scheme best = scheme_;
  int most = 0;
  for (const Scheme& scheme : schemes) {
    scheme_ = scheme;
    int present = 0;
    for (const Projection projection : {Projection::kGate, Projection::kUp, Projection::kDown}) {
      for (const int expert : {0, sizes.num_experts - 1}) {
        present += sources.checkpoint().has_any(name(projection, expert)) ? 1 : 0;
      }
    }
    if (is_fused() && sizes.activation == WD_RELU2) continue;
    if (present > most) best = scheme;
    most = std::max(most, present);
  }
  scheme_ = best;
}

Naming Naming::of_experts(Sources& sources, const Site& site, const wd_experts& sizes, bool interleaved,
                          const MatrixRequest& common) {
  Naming naming(sources, site.block, kExpertSchemes, sizes);
  naming.interleaved_ = interleaved && naming.is_fused();
  naming.fit_width(sources, common);
  naming.transposed_ = naming.is_transposed(sources);
  return naming;
}

Naming Naming::of_shared(Sources& sources, const Site& site, const wd_experts& sizes, const MatrixRequest& common) {
  Naming naming(sources, site.shared, kSharedSchemes, sizes);
  naming.fit_width(sources, common);
  return naming;
}

// A pruned layer is narrower than its config. The first `up` gives the width, and every other matrix must agree.
void Naming::fit_width(Sources& sources, MatrixRequest request) {
  request.name = name(Projection::kUp, 0);
  const Tensor* up = peek_codes(sources, request.name);
  const Tensor* down = peek_codes(sources, name(Projection::kDown, 0));
  if (up == nullptr || down == nullptr || up->shape.size() < 2 || down->shape.size() < 2) return;
  int64_t rows = 0;
  if (scheme_.kind != Kind::kStacked) {
    if (up->shape.size() == 2) rows = size_of_matrix(sources, request)[0];
  } else if (down->shape[1] == sizes_.hidden && !is_transposed(sources)) {
    rows = up->shape[1];
  } else if (up->shape[1] == sizes_.hidden && down->shape.back() == sizes_.hidden) {
    rows = up->shape.back();
  }
  const int64_t width = rows / (is_fused() ? 2 : 1);
  if (width >= 8 && width <= WD_MAX_WIDTH && width % 8 == 0) sizes_.intermediate = static_cast<int32_t>(width);
}

std::string Naming::name(Projection projection, int expert) const {
  const std::string_view last = scheme_.names.at(static_cast<size_t>(projection));
  if (scheme_.kind == Kind::kNumbered) return fmt::format("{}experts.{}.{}", prefix_, expert, last);
  return fmt::format("{}{}", prefix_, last);
}

// Fused experts are stored as [E,2I,H] and [E,H,I], or with both turned. Either tensor may be square, but never both,
// so the pair always tells. Only N is compared, since K may be packed.
bool Naming::is_transposed(Sources& sources) const {
  if (!is_fused() || scheme_.kind != Kind::kStacked) return false;
  const auto ends_in = [&](Projection projection, int64_t outputs) {
    const Tensor* codes = peek_codes(sources, name(projection, 0));
    return codes == nullptr || (codes->shape.size() == 3 && codes->shape[2] == outputs);
  };
  return ends_in(Projection::kUp, int64_t{2} * sizes_.intermediate) && ends_in(Projection::kDown, sizes_.hidden);
}

void Naming::locate(Projection projection, int expert, MatrixRequest& request) const {
  const bool is_down = projection == Projection::kDown;
  const bool is_part = is_fused() && !is_down;
  const bool stacked = scheme_.kind == Kind::kStacked;
  request.name = name(projection, expert);
  request.rows = is_down ? sizes_.hidden : sizes_.intermediate;
  request.columns = is_down ? sizes_.intermediate : sizes_.hidden;
  request.placement = {.experts = stacked ? sizes_.num_experts : 0,
                       .expert = stacked ? expert : 0,
                       .parts = is_part ? 2 : 1,
                       .part = is_part && projection == Projection::kUp ? 1 : 0,
                       .interleaved = is_part && interleaved_,
                       .transposed = transposed_};
}

}  // namespace wd::checkpoint
