// Tensor-parallel slices of I, most of which start inside a scale block.
#include <numeric>

#include "support/fixture.h"

namespace wd::test {
namespace {

class Shards : public Conformance {
 protected:
  // Slices are read in place, and as packed copies whose rows may be aligned to only four bytes.
  void check_sum(ExpertsSpec spec, std::vector<int> widths) {
    for (int& width : widths) width = width_for(spec.format, width);
    spec.intermediate = std::reduce(widths.begin(), widths.end());
    spec.hidden = width_for(spec.format, spec.hidden);
    const TestExperts whole = random_experts(spec);
    const Tokens tokens = random_tokens(Layer(whole), {.count = 3, .y_dtype = WD_F32});
    for (const bool copied : {false, true}) {
      Table sum(3, std::vector<double>(spec.hidden));
      int first = 0;
      for (const int width : widths) {
        const TestExperts slice = neuron_shard(whole, first, width);
        const Tokens part = clone(tokens);
        check(Runner(variant(), Layer(copied ? compacted(slice) : slice)), part);
        accumulate(sum, outputs_of(part));
        first += width;
      }
      expect_pass(compare_close(sum, oracle_outputs(Layer(whole), tokens)),
                  text("the sum of ", widths.size(), copied ? " copies, " : " views, ", describe(spec)));
    }
  }
};
WD_INSTANTIATE(Shards, each_format());

TEST_P(Shards, EqualSlicesSumToTheWhole) {
  for (const auto& [intermediate, ranks] : {std::pair{768, 4}, {768, 8}, {640, 8}, {1440, 4}}) {
    check_sum({.format = format(), .experts = 2, .hidden = 32, .bias_dtype = WD_BF16},
              std::vector<int>(ranks, intermediate / ranks));
  }
}

TEST_P(Shards, SlicesOfAnyWidthAndStart) {
  const std::vector<int> widths{8, 16, 96, 16, 264, 232};
  ExpertsSpec spec{.format = format(), .experts = 2, .hidden = 40, .group_size = 32};
  spec.layout = Layout::kGateFirst;
  check_sum(spec, widths);
  spec.activation = WD_RELU2;
  spec.group_size = 512;
  spec.scale_dtype = WD_BF16;
  check_sum(spec, widths);
}

TEST_P(Shards, CopiedSliceTouchesNothingPastEitherEnd) {
  const TestExperts whole = random_experts({.format = format(), .experts = 2, .hidden = 32, .intermediate = 512});
  for (const Fence fence : {Fence::kPageStart, Fence::kPageEnd}) {
    check(Layer(compacted(neuron_shard(whole, width_for(format(), 120), width_for(format(), 264)))), {.count = 2},
          fence);
  }
}

}  // namespace
}  // namespace wd::test
