#include "bench/step_benchmark.h"

#include <gmock/gmock.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>

#include "base/error.h"
#include "bench/host_device.h"
#include "bench/options.h"
#include "bench/report.h"

namespace wd::bench {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

// One dense layer, then two blocks with a shared expert.
constexpr const char* kTinyGlm = R"({"model_type": "glm4_moe", "num_hidden_layers": 3, "first_k_dense_replace": 1,
  "hidden_size": 128, "intermediate_size": 256, "moe_intermediate_size": 64, "n_routed_experts": 8,
  "n_shared_experts": 1, "num_experts_per_tok": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64,
  "partial_rotary_factor": 0.5, "use_qk_norm": true, "attention_bias": true, "vocab_size": 1001})";

StepModel model_of(Options options, const char* config = nullptr) {
  const auto file = std::filesystem::path(testing::TempDir()) / fmt::format("step_config_{}.json", getpid());
  if (config != nullptr) {
    std::ofstream(file) << config;
    options.models = {file.string()};
  }
  const Layer layer = layers_of(options).front();
  const StepModel model = step_model_of(options, layer);
  std::filesystem::remove(file);
  return model;
}

std::vector<StepRow> rows_of(measure::Device& device, const StepModel& model, Options options) {
  options.step = true;
  options.threads = 1;
  std::vector<StepRow> rows;
  run_step(device, model, step_settings_of(options), 1e9, [&](const StepRow& row) { rows.push_back(row); });
  return rows;
}

Options on_device(const char* device, const char* tokens, const char* contexts) {
  Options options;
  options.device = device;
  options.tokens = tokens;
  options.contexts = contexts;
  return options;
}

TEST(StepBenchmark, CountsEveryByteThatAStepReads) {
  HostDevice device;
  const StepModel model = model_of({}, kTinyGlm);
  EXPECT_EQ(model.decoder.rotary_size, 32);
  const std::vector<StepRow> rows = rows_of(device, model, on_device("cpu", "1,5", "7"));
  ASSERT_EQ(rows.size(), 2);
  constexpr int kAttention = 128 * (256 + 128 + 128 + 256) + 512 + 2 * 128 * 7;  // matrices, biases, keys and values
  constexpr int kBlock = (2 + 1) * 3 * 128 * 64 + 8 * 128 + 8 * 2;               // experts, router and its F32 bias
  EXPECT_EQ(rows[0].bytes, 2 * (3 * kAttention + 3 * 128 * 256 + 2 * kBlock + 1001 * 128));
  EXPECT_DOUBLE_EQ(rows[0].floor_milliseconds, rows[0].bytes / 1e6);
  EXPECT_EQ(rows[0].distinct_experts, 2);
  EXPECT_GT(rows[1].distinct_experts, 2);
  EXPECT_EQ(rows[0].milliseconds, HostDevice::kCallTime / 1e3);
  EXPECT_TRUE(rows[0].passed.value_or(false) && rows[1].passed.value_or(false));
  EXPECT_THAT(table_heading(rows[0]), HasSubstr("3 of 3 layers"));
}

TEST(StepBenchmark, OnlyADisturbedRowLosesItsRatio) {
  HostDevice device;
  device.busy_time = HostDevice::kCallTime;
  const std::vector<StepRow> rows = rows_of(device, model_of({}, kTinyGlm), on_device("cpu", "1,2", "7"));
  EXPECT_THAT(table_line(rows.at(0)), HasSubstr("busy"));
  EXPECT_FALSE(rows.at(1).busy);
}

// On a GPU this is also the test of the chain: overlapping launches in a graph give the bits of launches in turn.
TEST(StepBenchmark, RunsInOtherFormats) {
  const bool gpu = wd_cuda_device_count() > 0;
  const std::unique_ptr<measure::Device> device = gpu ? measure::open_cuda() : std::make_unique<HostDevice>();
  for (const char* format : {"bf16-packed", "int4-zp"}) {
    Options options = gpu ? on_device("cuda", "1,3,40", "9,700") : on_device("cpu", "2", "9");
    options.formats = options.dense_format = format;
    for (const StepRow& row : rows_of(*device, model_of(options, kTinyGlm), options)) {
      EXPECT_TRUE(row.passed.value_or(false)) << table_line(row);
    }
  }
}

TEST(StepBenchmark, OnlyLosslessPackingSpreadsFromTheExperts) {
  Options options;
  options.formats = "bf16-packed";
  EXPECT_EQ(model_of(options).head_format, WD_FORMAT_BF16_PACKED);
  options.formats = "fp8";
  EXPECT_EQ(model_of(options).decoder.format.format, WD_FORMAT_BF16);
  options.dense_format = "fp8";
  EXPECT_EQ(model_of(options).decoder.format.format, WD_FORMAT_FP8_BLOCK);
  EXPECT_EQ(model_of(options).head_format, WD_FORMAT_BF16);
}

TEST(StepBenchmark, RefusesWhatItCannotTime) {
  Options options = on_device("cpu", "1", "256");
  HostDevice device;
  EXPECT_THAT([&] { rows_of(device, model_of(options), options); }, ThrowsMessage<Error>(HasSubstr("MB are free")));
  options.layers = 49;
  EXPECT_THAT([&] { model_of(options); }, ThrowsMessage<Error>(HasSubstr("--layers is 49")));
  EXPECT_THAT([&] { settings_of(options); }, ThrowsMessage<Error>(HasSubstr("need --step")));
  options.models = {"dsv3"};
  EXPECT_THAT([&] { model_of(options); }, ThrowsMessage<Error>(HasSubstr("does not know the rest of dsv3")));
}

}  // namespace
}  // namespace wd::bench
