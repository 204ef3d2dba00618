#include "support/spread.h"

#include <algorithm>
#include <cstring>

namespace wd::test {
namespace {

constexpr int64_t kSmallestExpertStride = int64_t{1} << 24;
constexpr int64_t kAlignment = 256;

Region sparse_region(wd_device device, int64_t bytes) {
  Region region(device, bytes, device == WD_DEVICE_CPU ? Fence::kPageStart : Fence::kExact);
  if (device != WD_DEVICE_CPU) region.poison();
  return region;
}

template <class Visit>
void for_each_grid(TestExperts& experts, const Visit& visit) {
  for (const auto projection : kProjections) {
    for (const auto member : kGrids) {
      Grid& grid = experts.*projection.*member;
      if (grid.data != nullptr) visit(grid);
    }
  }
}

}  // namespace

void run_spread_experts(const Variant& variant, const Layer& layer, const Tokens& tokens,
                        const std::vector<int>& places, int total) {
  TestExperts experts = layer.experts.value_or(TestExperts{});
  int64_t stride = 0;
  for_each_grid(experts, [&](const Grid& grid) { stride += round_up(grid.expert_stride, kAlignment); });
  stride = std::max(stride, kSmallestExpertStride);
  const Region region = sparse_region(variant.device, stride * total);

  int64_t offset = 0;
  for_each_grid(experts, [&](Grid& grid) {
    for (int expert = 0; expert < experts.spec.experts; ++expert) {
      region.write(places[expert] * stride + offset, grid.at(expert, 0), grid.expert_stride);
    }
    grid.data = region.data() + offset;
    offset += round_up(grid.expert_stride, kAlignment);
    grid.expert_stride = stride;
  });
  experts.spec.experts = total;
  experts.buffers = {};
  for (const auto projection : kProjections) keep_exception_list(experts.*projection, experts.buffers);

  const Tokens renamed = clone(tokens);
  for (int token = 0; token < tokens.spec.count; ++token) {
    for (int slot = 0; slot < tokens.spec.top_k; ++slot) {
      renamed.ids.store_id(token, slot, places[tokens.ids.load_id(token, slot)]);
    }
  }
  Runner(variant, Layer(experts)).run(renamed);
  std::memcpy(tokens.y.data, renamed.y.data, tokens.spec.count * tokens.y.stride);
}

void run_spread_tokens(const Runner& runner, const Tokens& tokens, int64_t stride) {
  const Region region = sparse_region(runner.variant.device, stride * tokens.spec.count);
  Tokens spread = tokens;
  spread.buffers = {};
  const auto for_each_row = [&](const auto& visit) {
    int64_t offset = 0;
    for (const auto tensor : {&Tokens::x, &Tokens::logits, &Tokens::ids, &Tokens::weights, &Tokens::y}) {
      const Rows& rows = tokens.*tensor;
      if (rows.data == nullptr) continue;
      spread.*tensor = {region.data() + offset, stride, rows.dtype};
      for (int token = 0; token < tokens.spec.count; ++token) {
        visit(token * stride + offset, rows.at(token, 0), rows.stride);
      }
      offset += round_up(rows.stride, kAlignment);
    }
  };
  for_each_row([&](int64_t place, const uint8_t* row, int64_t bytes) { region.write(place, row, bytes); });
  const Call call(runner, spread);
  call.launch();
  call.wait();
  for_each_row([&](int64_t place, uint8_t* row, int64_t bytes) { std::ranges::copy(region.read(place, bytes), row); });
}

}  // namespace wd::test
