// The problem's tensors as a call of warpdecode, whose folder must be in LD_LIBRARY_PATH.
#pragma once

#include <cuda_runtime.h>
#include <warpdecode/warpdecode.h>
#include <warpforge.h>

#include <cstdio>
#include <cstdlib>
#include <map>
#include <string>

constexpr int kAuto = -1;  // leaves a launch parameter to the planner

inline void check(bool holds) {
  if (holds) return;
  std::fprintf(stderr, "warpdecode: %s\n", wd_last_error());
  std::exit(1);
}

// `tensors` are the codes, the scales and the biases. Takes every `step`th row, from row `first`.
inline wd_projection projection(const wf_tensor* tensors, int first, int step) {
  const int64_t rows = tensors[0].shape[1], codes = tensors[0].shape[2], scales = tensors[1].shape[2];
  wd_projection matrix{sizeof matrix};
  matrix.weights = static_cast<const uint8_t*>(tensors[0].data) + first * codes;
  matrix.expert_stride = rows * codes;
  matrix.row_stride = step * codes;
  matrix.scales = static_cast<const uint8_t*>(tensors[1].data) + first * scales;
  matrix.scale_expert_stride = rows * scales;
  matrix.scale_row_stride = step * scales;
  matrix.bias = static_cast<const uint16_t*>(tensors[2].data) + first;
  matrix.bias_expert_stride = rows * sizeof(uint16_t);
  matrix.bias_stride = step * sizeof(uint16_t);
  return matrix;
}

inline void run_layer(const wf_call* call, const std::map<std::string, int>& parameters) {
  const wf_tensor* in = call->inputs;
  const wd_projection gate = projection(in + 3, 0, 2), up = projection(in + 3, 1, 2), down = projection(in + 6, 0, 1);
  wd_experts experts{sizeof experts};
  experts.num_experts = static_cast<int32_t>(in[3].shape[0]);
  experts.hidden = static_cast<int32_t>(in[0].shape[1]);
  experts.intermediate = static_cast<int32_t>(in[3].shape[1] / 2);
  experts.format = WD_FORMAT_MXFP4;
  experts.alpha = 1.702F;
  experts.beta = 1;
  experts.limit = 7;
  experts.gate = &gate;
  experts.up = &up;
  experts.down = &down;

  wd_batch batch{sizeof batch};
  batch.tokens = in[1].shape[0];
  batch.top_k = static_cast<int32_t>(in[1].shape[1]);
  batch.x = in[0].data;
  batch.ids = in[1].data;
  batch.routing_weights = in[2].data;
  batch.y = call->outputs[0].data;

  std::string tuning;
  for (const auto& [name, value] : parameters) {
    if (value != kAuto) tuning += (tuning.empty() ? "" : ",") + name + "=" + std::to_string(value);
  }

  static wd_context context{sizeof context, WD_DEVICE_CUDA};  // keeps the workspace between calls
  const wd_block block{sizeof block, nullptr, &experts};
  size_t bytes = 0;
  check(wd_workspace_bytes(&block, batch.tokens, batch.top_k, &bytes) == WD_OK);
  if (bytes > context.workspace_bytes) {
    cudaFree(context.workspace);
    cudaMalloc(&context.workspace, context.workspace_bytes = bytes);
  }
  context.stream = call->stream;
  context.tuning = tuning.c_str();
  check(wd_experts_forward(&context, &experts, &batch) == WD_OK);
}
