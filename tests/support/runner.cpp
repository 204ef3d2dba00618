#include "support/runner.h"

#include <fnmatch.h>

#include <algorithm>
#include <cstring>
#include <stdexcept>

#include "support/gpu.h"
#include "support/text.h"

namespace wd::test {
namespace {

void copy_rows(const Rows& rows, int count, size_t columns, const Relocate& source) {
  if (rows.data == nullptr) return;
  for (int row = 0; row < count; ++row) {
    std::memcpy(rows.at(row, 0), source(rows.at(row, 0)), columns * dtype_bytes(rows.dtype));
  }
}

void collect_outputs(const Call& call) {
  const Tokens& tokens = call.tokens;
  std::vector<Bytes> after = call.tensors.contents();
  std::vector<uint8_t*> bases(after.size());
  std::ranges::transform(after, bases.begin(), [](Bytes& bytes) { return bytes.data(); });
  const Relocate source = relocator(tokens.buffers, bases);
  copy_rows(tokens.y, tokens.spec.count, tokens.hidden, source);
  if (call.runner.layer.router) {
    copy_rows(tokens.ids, tokens.spec.count, tokens.spec.top_k, source);
    copy_rows(tokens.weights, tokens.spec.count, tokens.spec.top_k, source);
  }
  for (size_t i = 0; i < after.size(); ++i) {
    const Bytes& before = *tokens.buffers.all[i];
    if (after[i] == before) continue;
    const auto byte = std::ranges::mismatch(after[i], before).in2 - before.begin();
    throw std::runtime_error(text("byte ", byte, " of batch tensor ", i, " is no output, but was written"));
  }
  static_cast<void>(call.workspace.contents());
}

// Other kernels stand in only where the plan says why.
void check_plan(const Call& call) {
  if (!call.runner.layer.experts || call.batch.tokens == 0) return;
  const wd_plan plan = call.plan();
  const char* expected = plan.unmet == nullptr ? call.runner.variant.plans : "@(tile|ring)/*";
  if (fnmatch(expected, plan.name, FNM_EXTMATCH) != 0)
    throw std::runtime_error(text(call.description(), ": the plan is ", plan.name, ", not ", expected));
}

}  // namespace

Runner::Runner(const Variant& on, Layer given, Fence kind)
    : variant(on),
      layer(std::move(given)),
      fence(kind),
      weights(on.device, layer.buffers, kind),
      view(layer, weights.relocator()) {}

void Runner::run(const Tokens& tokens) const {
  const Call call(*this, tokens);
  call.launch();
  call.finish();
}

size_t Runner::workspace_bytes(int64_t tokens, int top_k) const {
  size_t bytes = 0;
  if (wd_workspace_bytes(&view.block, tokens, top_k, &bytes) != WD_OK) throw std::runtime_error(wd_last_error());
  return bytes;
}

bool Runner::weights_unchanged() const {
  return std::ranges::equal(weights.contents(), layer.buffers.all,
                            [](const Bytes& now, const auto& before) { return now == *before; });
}

Call::Call(const Runner& on, Tokens given)
    : runner(on),
      tokens(std::move(given)),
      tensors(on.variant.device, tokens.buffers, on.fence),
      workspace(on.variant.device, on.workspace_bytes(tokens.spec.count, tokens.spec.top_k), on.fence),
      context{.size = sizeof context,
              .device = on.variant.device,
              .kernel = on.variant.kernel,
              .stream = nullptr,
              .workspace = workspace.data(),
              .workspace_bytes = workspace.size(),
              .threads = 0,
              .overlap_launch = on.variant.overlap_launch ? 1 : 0,
              .tuning = on.variant.tuning,
              .batch_invariant = on.variant.batch_invariant ? 1 : 0},
      batch(tokens.view(tensors.relocator())) {
  if (on.fence != Fence::kBands) workspace.poison();
}

wd_plan Call::plan() const {
  wd_plan found{.size = sizeof found};
  if (wd_plan_block(&context, &runner.view.block, batch.tokens, batch.top_k, &found) != WD_OK)
    throw std::runtime_error(text(description(), ": ", wd_last_error()));
  return found;
}

wd_status Call::try_launch() const {
  const wd_block& block = runner.view.block;
  if (!runner.layer.experts) return wd_route(&context, block.router, &batch);
  if (!runner.layer.router && !runner.layer.shared) return wd_experts_forward(&context, block.experts, &batch);
  return wd_block_forward(&context, &block, &batch);
}

void Call::launch() const {
  if (try_launch() != WD_OK) throw std::runtime_error(text(description(), ": ", wd_last_error()));
  check_plan(*this);
}

void Call::wait() const {
  if (runner.variant.device == WD_DEVICE_CUDA) wait_for_gpu(context.stream, description());
}

void Call::finish() const {
  wait();
  try {
    collect_outputs(*this);
  } catch (const std::runtime_error& error) {
    throw std::runtime_error(text(description(), ": ", error.what()));
  }
}

void Call::reload(const Tokens& other) const {
  for (size_t i = 0; i < tokens.buffers.all.size(); ++i) {
    std::ranges::copy(*other.buffers.all.at(i), tokens.buffers.all[i]->begin());
  }
  tensors.upload();
}

std::string Call::description() const { return text(runner.variant.name, ": ", describe(runner.layer, tokens)); }

}  // namespace wd::test
