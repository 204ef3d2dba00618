#include "bench/benchmark.h"

#include <gmock/gmock.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <fstream>

#include "base/error.h"
#include "bench/host_device.h"
#include "bench/options.h"
#include "bench/report.h"
#include "bench/router_workload.h"
#include "format/formats.h"

namespace wd::bench {
namespace {

using testing::HasSubstr;

constexpr size_t kBf16ExpertBytes = size_t{3} * 256 * 128 * 2;

Model small_model() { return plain_model(256, 128, 16, 4); }

Settings settings_for(std::vector<int> tokens) {
  Settings settings;
  settings.tokens = std::move(tokens);
  settings.threads = 1;
  return settings;
}

std::vector<Row> rows_of(measure::Device& device, const Model& model, const Settings& settings) {
  std::vector<Row> rows;
  run(device, {"small", model}, settings, [&](const Row& row) { rows.push_back(row); });
  return rows;
}

Timing timing_of(const Row& row) { return row.timing.value_or(Timing{}); }
double error_of(const Row& row) { return row.accuracy.value_or(Accuracy{1, 0}).relative_l2; }

wd_context cpu_context() {
  wd_context context{};
  context.size = sizeof context;
  context.threads = 1;
  return context;
}

TEST(Benchmark, EveryFormatPassesWithTheErrorOfTwoRoundings) {
  for (const FormatInfo& format : all_formats()) {
    Model model = small_model();
    model.experts.format = format.id;
    HostDevice device(500000);
    const std::vector<Row> rows = rows_of(device, model, settings_for({3}));
    EXPECT_TRUE(succeeded(rows)) << format.name;
    EXPECT_NEAR(error_of(rows.at(0)), 2.35e-3, 3e-4) << format.name;
  }
}

TEST(Benchmark, EveryPresetsBlockPassesAtASmallSize) {
  for (const std::string& name : preset_names()) {
    Model model = find_preset(name).value_or(Model{});
    check_sizes(model);
    model.experts.hidden = model.shared.hidden = 128;
    model.experts.intermediate = model.shared.intermediate = 64;
    Settings settings = settings_for({2});
    settings.whole_block = true;
    HostDevice device;
    EXPECT_TRUE(succeeded(rows_of(device, model, settings))) << name;
  }
}

TEST(Benchmark, RunsOnTheGpu) {
  if (wd_cuda_device_count() == 0) GTEST_SKIP() << "no GPU";
  Settings settings = settings_for({1, 9});
  settings.device = WD_DEVICE_CUDA;
  settings.whole_block = true;
  settings.variants = {{WD_KERNEL_TILE, "no_such_parameter=1"}, {}};
  const std::vector<Row> rows = rows_of(*measure::open_cuda(), plain_model(1024, 512, 16, 8), settings);
  EXPECT_TRUE(succeeded(rows));
  EXPECT_THAT(rows.at(0).refusal, HasSubstr("no_such_parameter"));
  EXPECT_TRUE(timing_of(rows.at(1)).cold);
}

TEST(Benchmark, CountsDistinctExpertsWithTheirScales) {
  HostDevice device;
  Model model = small_model();
  const std::vector<Row> rows = rows_of(device, model, settings_for({1, 64}));
  EXPECT_EQ(timing_of(rows.at(0)).bytes, 4 * kBf16ExpertBytes);
  EXPECT_EQ(timing_of(rows.at(1)).bytes, 16 * kBf16ExpertBytes);
  EXPECT_EQ(timing_of(rows.at(0)).microseconds, HostDevice::kCallTime);
  EXPECT_EQ(timing_of(rows.at(0)).floor_microseconds, HostDevice::kReadTime);

  model.experts.format = WD_FORMAT_MXFP4;
  EXPECT_EQ(LayerPool(device, model, false, 0).bytes_read(1), 3 * 256 * 128 * 17 / 32);
}

TEST(Benchmark, PackedWeightsCountTheirRecordsAndTheirList) {
  constexpr double kRows = 2 * 128 + 256;
  constexpr double kFixedBytes = kBf16ExpertBytes * 0.75 + kRows * 9;
  HostDevice device(500000);
  Model model = small_model();
  model.experts.format = WD_FORMAT_BF16_PACKED;
  Sample sample = gaussian_sample(size_t{128} * 31, 0.1F, 1);
  for (uint16_t& weight : sample) weight |= 0x3c00;  // none is small enough to be an exception
  EXPECT_EQ(LayerPool(device, model, false, 0, sample).bytes_read(1), kFixedBytes);
  for (size_t i = 0; i < sample.size(); i += 32) sample[i] = 0x0101;
  EXPECT_EQ(LayerPool(device, model, false, 0, sample).bytes_read(1), kFixedBytes + kBf16ExpertBytes / 16.0);

  Settings settings = settings_for({3});
  settings.weights_file = testing::TempDir() + "bench_sample_" + std::to_string(getpid());
  EXPECT_THAT([&] { rows_of(device, model, settings); }, testing::ThrowsMessage<Error>(HasSubstr("--weights is")));
  for (size_t i = 0; i < sample.size(); ++i) sample[i] = i % 32 == 0 ? 0x3e80 + i / 32 : 0x0101;
  std::ofstream(settings.weights_file).write(reinterpret_cast<const char*>(sample.data()), 2 * std::ssize(sample));
  EXPECT_TRUE(succeeded(rows_of(device, model, settings)));  // here the listed weights are all that count
  std::remove(settings.weights_file.c_str());
}

TEST(Benchmark, ALonePackedLayerHasAFloorWhenEveryExpertIsRead) {
  HostDevice device;
  Model model = plain_model(256, 128, 4, 4);
  model.experts.format = WD_FORMAT_BF16_PACKED;
  Sample sample = gaussian_sample(size_t{128} * 31, 0.1F, 1);
  for (size_t i = 0; i < sample.size(); i += 32) sample[i] = 0x0101;
  Settings settings = settings_for({1});
  settings.weights_file = testing::TempDir() + "bench_lone_" + std::to_string(getpid());
  std::ofstream(settings.weights_file).write(reinterpret_cast<const char*>(sample.data()), 2 * std::ssize(sample));
  const Timing timing = timing_of(rows_of(device, model, settings).at(0));
  std::remove(settings.weights_file.c_str());
  EXPECT_GT(timing.bytes, LayerPool(device, model, false, 0, sample).memory().size());
  EXPECT_EQ(timing.floor_microseconds, HostDevice::kReadTime);
}

TEST(Benchmark, ALargeBatchTakesFewerCallsAndIsStillChecked) {
  HostDevice device;
  const std::vector<Row> rows = rows_of(device, plain_model(128, 64, 2, 1), settings_for({300, 1}));
  EXPECT_EQ(timing_of(rows.at(0)).calls, 4);
  EXPECT_EQ(timing_of(rows.at(1)).calls, 16);
  EXPECT_NEAR(error_of(rows.at(0)), 2.35e-3, 5e-4);
}

TEST(Benchmark, ABlockAlsoCountsItsRouterAndSharedExpert) {
  HostDevice device;
  Model model = small_model();
  model.shared = model.experts;
  model.shared.num_experts = 1;
  EXPECT_EQ(LayerPool(device, model, true, 0).bytes_read(4), 5 * kBf16ExpertBytes + size_t{16} * 256 * 2);
  EXPECT_EQ(LayerPool(device, model, false, 0).bytes_read(4), 4 * kBf16ExpertBytes);
}

TEST(Benchmark, ALayerIsNotReadAgainWithinTheColdDistance) {
  for (const size_t distance : {size_t{1}, 8 * kBf16ExpertBytes, 8 * kBf16ExpertBytes + 1, 70 * kBf16ExpertBytes}) {
    HostDevice device(distance);
    Settings settings = settings_for({1});
    settings.check = false;
    const Timing timing = timing_of(rows_of(device, small_model(), settings).at(0));
    EXPECT_GE((timing.layers - 1) * timing.bytes, distance);
    EXPECT_GE(timing.calls, 16);
    EXPECT_EQ(timing.calls % std::max(timing.layers, 1), 0);
    EXPECT_TRUE(timing.cold);
  }
}

TEST(Benchmark, SaysWhenALayerCannotBeColdOrDoesNotFit) {
  HostDevice device(size_t{1} << 30);
  EXPECT_FALSE(LayerPool(device, plain_model(8, 8, 2, 1), false, 0).cold());
  EXPECT_THAT([&] { LayerPool(device, small_model(), false, 0); },
              testing::ThrowsMessage<Error>(HasSubstr("100 MB are free")));
}

TEST(Tokens, SkewedRoutingFollowsZipfsLaw) {
  HostDevice device;
  const LayerPool pool(device, plain_model(8, 8, 4, 1), false, 0);
  constexpr int kDraws = 5000;
  for (const Routing routing : {Routing::kUniform, Routing::kSkewed}) {
    const TokenSource source(pool, routing, 1);
    std::vector<double> shares(4);
    for (int index = 0; index < kDraws; ++index) shares[source.token(0, index).ids.at(0)] += 1.0 / kDraws;
    std::ranges::sort(shares, std::greater{});
    for (int rank = 0; rank < 4; ++rank) {
      EXPECT_NEAR(shares[rank], routing == Routing::kUniform ? 0.25 : 0.48 / (rank + 1), 0.02);
    }
  }
}

TEST(Tokens, TheRouterChoosesTheDrawnExperts) {
  HostDevice device;
  const LayerPool pool(device, plain_model(1024, 8, 64, 4), true, 0);
  const Workload workload(pool, TokenSource(pool, Routing::kSkewed, 1), 4, 8);
  const double drawn = workload.distinct_experts();
  for (int call = 0; call < 4; ++call) workload.run(cpu_context(), call);
  EXPECT_EQ(workload.distinct_experts(), drawn);
}

TEST(ErrorCheck, FailsUnwrittenAndWrongOutputs) {
  HostDevice device;
  const LayerPool pool(device, small_model(), false, 0);
  const TokenSource source(pool, Routing::kUniform, 1);
  const Workload workload(pool, source, 8, 5);
  const ErrorCheck check(pool, source, 4);
  workload.poison_outputs();
  for (int call = 0; call < 7; ++call) workload.run(cpu_context(), call);
  EXPECT_TRUE(std::isnan(check.of(workload).relative_l2));
  EXPECT_FALSE(check.of(workload).passes());
  workload.run(cpu_context(), 7);
  EXPECT_TRUE(check.of(workload).passes());
  const LayerPool other_weights(device, small_model(), false, 1);
  EXPECT_FALSE(ErrorCheck(other_weights, source, 4).of(workload).passes());
}

TEST(Benchmark, TheRouterAloneIsColdAndReadsOnlyItsOwnBytes) {
  Model model = small_model();
  model.has_shared_gate = model.has_logit_bias = true;
  constexpr size_t kRouterBytes = size_t{16} * (256 * 2 + 4);
  HostDevice device(5 * kRouterBytes);
  Settings settings = settings_for({1, 70});
  settings.router_alone = true;
  const std::vector<Row> rows = rows_of(device, model, settings);
  ASSERT_EQ(rows.size(), 2);
  for (const Row& row : rows) {
    EXPECT_EQ(timing_of(row).bytes, kRouterBytes);
    EXPECT_EQ(timing_of(row).layers, 6);
    EXPECT_EQ(timing_of(row).floor_microseconds, HostDevice::kReadTime);
    EXPECT_LT(error_of(row), 1e-5);
  }
}

TEST(RouterWorkload, FailsUnwrittenOutputs) {
  HostDevice device;
  const RouterPool pool(device, small_model(), 0);
  const RouterWorkload workload(pool, 5, 1);
  workload.poison_outputs();
  for (int call = 1; call < RouterWorkload::kBatches; ++call) workload.run(cpu_context(), call);
  EXPECT_FALSE(workload.accuracy().passes());
  workload.run(cpu_context(), 0);
  EXPECT_TRUE(workload.accuracy().passes());
}

TEST(Benchmark, OnlyAWholeBlockSaysWhatItsRouterAdds) {
  HostDevice device;
  Settings settings = settings_for({2});
  EXPECT_EQ(timing_of(rows_of(device, small_model(), settings).at(0)).router_microseconds, std::nullopt);
  settings.whole_block = true;
  const std::vector<Row> rows = rows_of(device, small_model(), settings);
  EXPECT_EQ(timing_of(rows.at(0)).router_microseconds, 0);  // every call takes the same time here
  EXPECT_THAT(json_report("host", settings, rows), HasSubstr("router_microseconds"));
}

TEST(Benchmark, OnlyARefusedTuningIsForgiven) {
  Row measured{};
  measured.timing = Timing{};
  const Row refused{};
  Row refused_tuning{};
  refused_tuning.variant.tuning = "a=1";
  Row inaccurate = measured;
  inaccurate.accuracy = Accuracy{3.1e-3, 1};
  EXPECT_TRUE(succeeded({measured, refused_tuning}));
  EXPECT_FALSE(succeeded({refused_tuning}));
  EXPECT_FALSE(succeeded({measured, refused}));
  EXPECT_FALSE(succeeded({measured, inaccurate}));
}

TEST(Report, ARefusedRowSaysWhyAndTheRunGoesOn) {
  HostDevice device;
  Settings settings = settings_for({1});
  settings.threads = -1;
  settings.variants = {{WD_KERNEL_TILE, "a=\"1\""}, {}};
  const std::vector<Row> rows = rows_of(device, small_model(), settings);
  ASSERT_EQ(rows.size(), 2);
  EXPECT_THAT(table_line(rows[0]), HasSubstr("tile a=\"1\" refused: context.threads"));
  EXPECT_THAT(json_report("host", settings, rows), HasSubstr(R"("tuning": "a=\"1\"")"));
}

TEST(Report, ARowWhoseTimeOrFloorWasDisturbedHasNoRatio) {
  for (const double disturbed : {HostDevice::kCallTime, HostDevice::kReadTime}) {
    HostDevice device;
    device.busy_time = disturbed;
    const std::vector<Row> rows = rows_of(device, small_model(), settings_for({1, 1}));
    EXPECT_THAT(table_line(rows.at(0)), HasSubstr(" 2.0     busy "));
    EXPECT_THAT(table_line(rows.at(1)), HasSubstr(" 2.0    4.000 "));
    EXPECT_THAT(json_report("host", {}, {rows[0]}), HasSubstr("\"busy\": true"));
    EXPECT_THAT(json_report("host", {}, {rows[1]}), testing::Not(HasSubstr("busy")));
  }
}

TEST(Report, GivesTheRateOfDistinctBytes) {
  const Timing timing{
      .microseconds = 20, .spread = 0, .floor_microseconds = 16, .bytes = 5e7, .calls = 16, .layers = 2, .cold = true};
  const Row row{{"small", small_model()}, Routing::kSkewed, 8, {}, timing, "", Accuracy{0.5, 0.9}};
  EXPECT_EQ(table_line(row),
            "skewed       8     50.0      20.0  2.500      16.0    1.250  5.00e-01  0.9000000 FAILED  auto\n");
  EXPECT_THAT(json_report("host", {}, {row}), HasSubstr("\"terabytes_per_second\": 2.5"));
}

TEST(Options, ListsMultiply) {
  Options options;
  options.models = {"mixtral", "gpt-oss-20b"};
  options.formats = "all";
  options.tensor_parallel = 2;
  options.tokens = "1, 32";
  options.routings = "both";
  options.kernels = "scalar,tile";
  options.tunings = {"", "a=1,b=2"};
  const std::vector<Layer> layers = layers_of(options);
  ASSERT_EQ(layers.size(), 2 * all_formats().size());
  EXPECT_EQ(layers.back().model.experts.intermediate, 1440);
  const Settings settings = settings_of(options);
  EXPECT_THAT(settings.tokens, testing::ElementsAre(1, 32));
  EXPECT_EQ(settings.routings.size(), 2);
  ASSERT_EQ(settings.variants.size(), 4);
  EXPECT_EQ(settings.variants[3].kernel, WD_KERNEL_TILE);
  EXPECT_EQ(settings.variants[3].tuning, "a=1,b=2");
  options.batch_invariant = "both";
  const std::vector<Variant> doubled = settings_of(options).variants;
  ASSERT_EQ(doubled.size(), 8);
  EXPECT_FALSE(doubled[6].batch_invariant);
  EXPECT_TRUE(doubled[7].batch_invariant);
}

TEST(Options, AllFormatsAreThoseThatTakeTheShape) {
  Options options;
  options.models = {"gpt-oss-20b"};
  options.formats = "all";
  options.tensor_parallel = 4;
  EXPECT_EQ(layers_of(options).size(), all_formats().size() - 1);
}

template <class Field, class Value>
std::string complaint(Field Options::* field, const Value& value) {
  Options options;
  options.*field = value;
  try {
    layers_of(options);
    settings_of(options);
  } catch (const Error& error) {
    return error.what();
  }
  return "accepted";
}

TEST(Options, AModelWithoutARouterHasNoWholeBlock) {
  const std::string path = testing::TempDir() + "bench_gemma4_" + std::to_string(getpid()) + ".json";
  std::ofstream(path) << R"({"model_type": "gemma4_text", "hidden_size": 64, "moe_intermediate_size": 32,
      "num_experts": 4, "top_k_experts": 2, "num_hidden_layers": 1, "enable_moe_block": true,
      "hidden_activation": "gelu_pytorch_tanh"})";
  Options options;
  options.models = {path};
  EXPECT_EQ(layers_of(options).at(0).model.experts.activation, WD_GEGLU_TANH);
  options.block = true;
  EXPECT_THAT([&] { layers_of(options); }, testing::ThrowsMessage<Error>(HasSubstr("--block needs a router")));
  std::remove(path.c_str());
}

TEST(Options, TheRouterAloneHasNoBlockAndNoSkew) {
  Options options;
  options.route = true;
  EXPECT_TRUE(settings_of(options).router_alone);
  options.routings = "both";
  EXPECT_THAT([&] { settings_of(options); }, testing::ThrowsMessage<Error>(HasSubstr("--routing")));
  options.block = true;
  EXPECT_THAT([&] { settings_of(options); }, testing::ThrowsMessage<Error>(HasSubstr("--block")));
}

TEST(Options, ABadValueIsNamed) {
  for (const char* tokens : {"", "0", "-1", "1,,2", "8x", "1.5", "16385", "99999999999"}) {
    EXPECT_THAT(complaint(&Options::tokens, tokens), HasSubstr("--tokens")) << tokens;
  }
  EXPECT_THAT(complaint(&Options::formats, "fp8,fp7"), HasSubstr("--format has 'fp7'"));
  EXPECT_THAT(complaint(&Options::weights_file, "sample"), HasSubstr("--weights needs --format bf16-packed"));
  EXPECT_THAT(complaint(&Options::routings, "zipf"), HasSubstr("--routing"));
  EXPECT_THAT(complaint(&Options::batch_invariant, "yes"), HasSubstr("--batch-invariant is 'yes'"));
  EXPECT_THAT(complaint(&Options::kernels, "fast"), HasSubstr("--kernel"));
  EXPECT_THAT(complaint(&Options::device, "tpu"), HasSubstr("--device"));
  EXPECT_THAT(complaint(&Options::hidden, 64), HasSubstr("--intermediate"));
  EXPECT_THAT(complaint(&Options::tensor_parallel, 5), HasSubstr("--tensor-parallel"));
  EXPECT_THAT(complaint(&Options::replays, -1), HasSubstr("--replays"));
  EXPECT_THAT(complaint(&Options::models, std::vector<std::string>{"qwen9"}), HasSubstr("the presets are qwen3-30b"));
  EXPECT_THROW(check_sizes(plain_model(64, 64, 2, 3)), Error);
}

}  // namespace
}  // namespace wd::bench
