// The ring kernel reads faster, and takes fewer instructions for 4 bits and for an expert with many pairs. But its
// start costs a few more microseconds.
#include "cuda/experts/select.h"

#include "cuda/experts/shared_layout.h"
#include "cuda/experts/tile/plan.h"
#include "format/formats.h"

namespace wd {
namespace {

constexpr int kCrowdedExpertsPerSlot = 8;
constexpr int64_t kLargeTokenBytes = int64_t{128} << 20;
constexpr int64_t kSparingTokenBytes = int64_t{40} << 20;  // for which that start is a tenth of the time

// A step of either size earns that start back. The tile kernels lose less on BF16, which needs no widening.
struct LongStep {
  int tokens;
  int64_t bytes;
};
constexpr int64_t kLeastStepBytes = int64_t{8} << 20;  // a shared expert may be too small at any number of tokens
constexpr LongStep kLongStep{8, int64_t{224} << 20};
constexpr LongStep kLongBf16Step{16, int64_t{640} << 20};

}  // namespace

bool prefers_ring(const ExpertsStep& step, const Tuning& tuning, bool batch_invariant) {
  if (tuning.ring) return *tuning.ring != 0;
  const Experts& experts = step.experts;
  const int bits = format_info(experts.format).bits;
  const int64_t token_bytes = step.top_k * expert_bytes(experts);
  const bool few_large_experts =
      experts.count <= kCrowdedExpertsPerSlot * step.top_k && token_bytes >= kLargeTokenBytes;
  if (bits == 4 || few_large_experts) return true;
  if (tuning.ring_from) return step.tokens >= *tuning.ring_from;
  // One family then serves every batch, and the tile kernels fall furthest behind on FP8 down rows of one stage.
  if (batch_invariant)
    return bits == 8 && experts.intermediate <= stage_columns(bits) && token_bytes >= kSparingTokenBytes;
  const LongStep least = bits == 16 ? kLongBf16Step : kLongStep;
  return most_step_bytes(step) >= (step.tokens >= least.tokens ? kLeastStepBytes : least.bytes);
}

}  // namespace wd
