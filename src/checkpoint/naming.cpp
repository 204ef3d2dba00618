#include "checkpoint/naming.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

namespace wd::checkpoint {
namespace {

using Kind = Naming::Scheme::Kind;

constexpr std::array<Naming::Scheme, 5> kExpertSchemes = {{
    {Kind::kNumbered, {"gate_proj", "up_proj", "down_proj"}},
    {Kind::kNumbered, {"w1", "w3", "w2"}},
    {Kind::kStacked, {"experts.gate_up_proj", "experts.gate_up_proj", "experts.down_proj"}},
    {Kind::kStacked, {"experts.gate_proj", "experts.up_proj", "experts.down_proj"}},
    {Kind::kStacked, {"input_linear", "input_linear", "output_linear"}},
}};

constexpr std::array<Naming::Scheme, 3> kSharedSchemes = {{
    {Kind::kSingle, {"gate_proj", "up_proj", "down_proj"}},
    {Kind::kSingle, {"w1", "w3", "w2"}},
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

Naming Naming::of_experts(Sources& sources, const Site& site, const Model& model) {
  Naming naming(sources, site.block, kExpertSchemes, model.experts);
  naming.interleaved_ = model.family->interleaved && naming.is_fused();
  naming.transposed_ = naming.is_transposed(sources);
  return naming;
}

Naming Naming::of_shared(Sources& sources, const Site& site, const Model& model) {
  return {sources, site.shared, kSharedSchemes, model.shared};
}

std::string Naming::name(Projection projection, int expert) const {
  const std::string_view last = scheme_.names.at(static_cast<size_t>(projection));
  if (scheme_.kind == Kind::kNumbered) return fmt::format("{}experts.{}.{}", prefix_, expert, last);
  return fmt::format("{}{}", prefix_, last);
}

// Fused experts are stored as [E,2I,H] and [E,H,I], or with both turned. Either tensor may be square, but never both,
// so the pair always tells. Only N is compared, since K may be packed.
bool Naming::is_transposed(Sources& sources) const {
  if (!is_fused()) return false;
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
