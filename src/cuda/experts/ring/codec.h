#pragma once

#include "cuda/experts/ring/phase.h"
#include "format/formats.h"

namespace wd::cuda {

// As with_codec(), but INT4 in groups of 128 or more has kernels of its own, which scale a quarter as often.
template <class Visitor>
void with_ring_codec(const Experts& experts, const Visitor& visit) {
  with_codec(experts.format, [&]<class Stored>(Stored stored) {
    if constexpr (std::is_same_v<typename Stored::Element, Uint4Element>) {
      if (has_quarter_scales(experts))
        return visit(Codec<Uint4Element, kFourBitQuarterColumns, Stored::kScaleDtype, Stored::kZeroPoints>{});
    }
    visit(stored);
  });
}

}  // namespace wd::cuda
