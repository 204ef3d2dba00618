/* One relu^2 expert whose weights are all 1, on a token of eight 1s: each neuron is 64, and each output 512. */
#include <stdio.h>
#include <stdlib.h>
#include <warpdecode/checkpoint.h>
#include <warpdecode/quantize.h>
#include <warpdecode/warpdecode.h>

enum { kWidth = 8, kBf16One = 0x3f80 };

int main(void) {
  uint16_t* ones = malloc(kWidth * kWidth * sizeof *ones);
  for (int i = 0; i < kWidth * kWidth; ++i) ones[i] = kBf16One;
  const wd_projection projection = {.size = sizeof projection, .weights = ones};
  const wd_experts experts = {.size = sizeof experts,
                              .num_experts = 1,
                              .hidden = kWidth,
                              .intermediate = kWidth,
                              .activation = WD_RELU2,
                              .up = &projection,
                              .down = &projection};
  const wd_block block = {.size = sizeof block, .experts = &experts};

  int32_t id = 0;
  float weight = 1;
  float y[kWidth] = {0};
  const wd_batch batch = {.size = sizeof batch,
                          .tokens = 1,
                          .top_k = 1,
                          .x = ones,
                          .ids = &id,
                          .routing_weights = &weight,
                          .y = y,
                          .y_dtype = WD_F32};

  wd_context context = {.size = sizeof context, .device = WD_DEVICE_CPU};
  wd_status status = wd_workspace_bytes(&block, batch.tokens, batch.top_k, &context.workspace_bytes);
  context.workspace = malloc(context.workspace_bytes);
  if (status == WD_OK) status = wd_experts_forward(&context, &experts, &batch);
  free(context.workspace);
  free(ones);

  printf("warpdecode %s from C: y[0] = %g %s\n", wd_version(), y[0], wd_last_error());
  return status == WD_OK && y[0] == 512 && y[kWidth - 1] == 512 ? EXIT_SUCCESS : EXIT_FAILURE;
}
