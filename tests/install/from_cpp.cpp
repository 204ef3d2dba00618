// The layer of from_c.c, 32 wide and quantised to MXFP8: each neuron is 1024, and each output 32768.
#include <cstdio>
#include <cstdlib>
#include <string_view>
#include <vector>
#include <warpdecode/warpdecode.hpp>

namespace {

namespace wd = warpdecode;
constexpr int kWidth = 32;

float first_output() {
  std::vector<uint16_t> ones(kWidth * kWidth, 0x3f80);
  auto dense = wd::make<wd_dense>();
  dense.data = ones.data();
  auto matrices = wd::make<wd_matrices>();
  matrices.num_experts = 1;
  matrices.rows = matrices.columns = kWidth;
  matrices.format = wd::format_named("mxfp8");
  const wd_layout layout = wd::quantized_layout(matrices);
  std::vector<uint8_t> codes(layout.weight_bytes);
  std::vector<uint8_t> scales(layout.scale_bytes);
  auto projection = wd::make<wd_projection>();
  projection.weights = codes.data();
  projection.scales = scales.data();
  auto context = wd::make<wd_context>();
  wd::quantize(context, matrices, dense, projection);

  auto experts = wd::make<wd_experts>();
  experts.num_experts = 1;
  experts.hidden = experts.intermediate = kWidth;
  experts.format = matrices.format;
  experts.activation = WD_RELU2;
  experts.up = experts.down = &projection;
  int32_t id = 0;
  float weight = 1;
  std::vector<float> y(kWidth);
  auto batch = wd::make<wd_batch>();
  batch.tokens = batch.top_k = 1;
  batch.x = ones.data();
  batch.ids = &id;
  batch.routing_weights = &weight;
  batch.y = y.data();
  batch.y_dtype = WD_F32;
  std::vector<uint8_t> workspace(wd::workspace_bytes(experts, batch.tokens, batch.top_k));
  context.workspace = workspace.data();
  context.workspace_bytes = workspace.size();
  wd::forward(context, experts, batch);
  return y[0];
}

bool names_a_missing_checkpoint() {
  try {
    const wd::Model model("no-such-checkpoint");
  } catch (const wd::Error& error) {
    return error.status() == WD_BAD_FILE &&
           std::string_view(error.what()).find("no-such-checkpoint") != std::string::npos;
  }
  return false;
}

}  // namespace

int main() {
  const float y = first_output();
  std::printf("warpdecode %s from C++: y[0] = %g\n", wd_version(), y);
  return y == 32768 && names_a_missing_checkpoint() ? EXIT_SUCCESS : EXIT_FAILURE;
}
