#include <array>
#include <fstream>

#include <tuple>

#include "base/numbers.h"
#include "checkpoint/view.h"
#include "folder.h"
#include "refusal.h"

namespace wd::checkpoint {
namespace {

using testing::Each;
using testing::ElementsAre;

uint32_t own_index(int64_t index) { return static_cast<uint32_t>(index); }

void put_bf16_experts(Folder& folder) {
  folder.put_experts([&](const std::string& name, int64_t rows, int64_t columns) {
    folder.put(name + ".weight", Dtype::kBF16, {rows, columns}, own_index);
  });
}

// The values of a dense [experts, rows, columns] array.
template <class T>
std::vector<T> grid(int experts, int rows, int columns, const std::function<int(int, int, int)>& value) {
  std::vector<T> values;
  for (int at = 0; at < experts * rows * columns; ++at) {
    values.push_back(static_cast<T>(value(at / columns / rows, at / columns % rows, at % columns)));
  }
  return values;
}

// Stored with each element's own index as its bits, so that every element shows where it came from.
void expect_fused_layout(const std::string& model_type, int hidden, int width, bool transposed) {
  SCOPED_TRACE(fmt::format("{} H={} I={} transposed={}", model_type, hidden, width, transposed));
  const bool interleaved = model_type == "gpt_oss";
  Folder folder(model_type, 2, hidden, width);
  const auto shape = [&](int rows, int columns) {
    return transposed ? Shape{2, columns, rows} : Shape{2, rows, columns};
  };
  folder.put("experts.gate_up_proj", Dtype::kBF16, shape(2 * width, hidden), own_index);
  folder.put("experts.down_proj", Dtype::kBF16, shape(hidden, width), own_index);
  if (interleaved) {
    folder.remove("gate.weight");
    folder.put("router.weight", Dtype::kBF16, {2, hidden});
    folder.put("router.bias", Dtype::kBF16, {2});
    folder.put("experts.gate_up_proj_bias", Dtype::kBF16, {2, 2 * width}, own_index);
    folder.put("experts.down_proj_bias", Dtype::kBF16, {2, hidden});
  }
  const LayerHandle layer = folder.load();
  const auto index = [&](int expert, int row, int column, int rows, int columns) {
    return expert * rows * columns + (transposed ? column * rows + row : row * columns + column);
  };
  for (const int part : {0, 1}) {
    const auto row_of = [&](int row) { return interleaved ? 2 * row + part : part * width + row; };
    const std::string name = part == 0 ? "experts.gate" : "experts.up";
    EXPECT_EQ(values_of<uint16_t>(layer, name + ".weights"), grid<uint16_t>(2, width, hidden, [&](int e, int n, int k) {
                return index(e, row_of(n), k, 2 * width, hidden);
              }));
    if (!interleaved) continue;
    EXPECT_EQ(values_of<uint16_t>(layer, name + ".bias"),
              grid<uint16_t>(2, width, 1, [&](int e, int n, int) { return e * 2 * width + row_of(n); }));
  }
  EXPECT_EQ(values_of<uint16_t>(layer, "experts.down.weights"),
            grid<uint16_t>(2, hidden, width, [&](int e, int n, int k) { return index(e, n, k, hidden, width); }));
}

TEST(Load, FusedExpertsInEitherOrientationEvenWhenOneIsSquare) {
  for (const bool transposed : {false, true}) {
    for (const char* model_type : {"qwen3_moe", "gpt_oss"}) {
      expect_fused_layout(model_type, 16, 8, transposed);
      expect_fused_layout(model_type, 16, 16, transposed);
      expect_fused_layout(model_type, 136, 72, transposed);
    }
  }
}

TEST(Load, TensorsInOppositeOrientationsAreRefused) {
  Folder folder("qwen3_moe", 2, 32, 8);
  folder.put("experts.gate_up_proj", Dtype::kBF16, {2, 16, 32});
  folder.put("experts.down_proj", Dtype::kBF16, {2, 8, 32});
  EXPECT_THAT([&] { (void)folder.load(); }, refused_with("down_proj is BF16 [2, 8, 32]; its block needs [2, 32, 8]"));
}

TEST(Load, TransposedBlockScalesAreTurnedOnceAndKeptAsStored) {
  const auto scale = [](int64_t index) { return bits_of(0.0013F + 0.0006F * static_cast<float>(index)); };
  Folder folder("qwen3_vl_moe", 2, 2048, 768);
  folder.put("experts.gate_up_proj", Dtype::kE4M3, {2, 2048, 1536});
  folder.put("experts.gate_up_proj_scale_inv", Dtype::kF32, {2, 16, 12}, scale);
  folder.put("experts.down_proj", Dtype::kE4M3, {2, 768, 2048});
  folder.put("experts.down_proj_scale_inv", Dtype::kF32, {2, 6, 16}, scale);
  const LayerHandle layer = folder.load();
  EXPECT_EQ(wd_layer_block(layer.get())->experts->format, WD_FORMAT_FP8_BLOCK);
  EXPECT_EQ(values_of<uint32_t>(layer, "experts.up.scales"),
            grid<uint32_t>(2, 6, 16, [&](int e, int n, int k) { return scale(e * 192 + k * 12 + 6 + n); }));
  EXPECT_EQ(values_of<uint32_t>(layer, "experts.down.scales"),
            grid<uint32_t>(2, 16, 6, [&](int e, int n, int k) { return scale(e * 96 + k * 16 + n); }));
}

TEST(Load, FusedBlockScalesThatCouldMeanTwoThingsAreRefused) {
  const auto load = [](int width) {
    Folder folder("qwen3_moe", 1, 256, width);
    folder.put("experts.gate_up_proj", Dtype::kE4M3, {1, 2 * width, 256});
    folder.put("experts.gate_up_proj_scale_inv", Dtype::kF32, {1, 4, 2}, own_index);
    folder.put("experts.down_proj", Dtype::kE4M3, {1, 256, width});
    folder.put("experts.down_proj_scale_inv", Dtype::kF32, {1, 2, 2});
    return values_of<uint32_t>(folder.load(), "experts.up.scales");
  };
  EXPECT_THAT(load(192), ElementsAre(4, 5, 6, 7));
  EXPECT_THAT([&] { load(224); }, refused_with("gate_up_proj_scale_inv is F32 [1, 4, 2]"));
}

TEST(Load, Nvfp4GlobalScalesBecomeMultipliersForEachExpertAndProjection) {
  for (const bool reciprocal : {false, true}) {
    Folder folder("qwen3_moe", 2, 32, 16);
    folder.put_experts([&](const std::string& name, int64_t rows, int64_t columns) {
      const float scale = (name.ends_with("gate_proj") ? 0.01F : 0.1F) * (name.starts_with("experts.1") ? 3 : 1);
      folder.put(name + (reciprocal ? ".weight_packed" : ".weight"), Dtype::kU8, {rows, columns / 2});
      folder.put(name + ".weight_scale", Dtype::kE4M3, {rows, columns / 16});
      folder.put(name + (reciprocal ? ".weight_global_scale" : ".weight_scale_2"), Dtype::kF32,
                 Shape(reciprocal ? 1 : 0, 1), bits_of(reciprocal ? 1 / scale : scale));
    });
    const LayerHandle layer = folder.load();
    using testing::FloatEq;
    EXPECT_THAT(values_of<float>(layer, "experts.gate.global_scales"), ElementsAre(FloatEq(0.01F), FloatEq(0.03F)));
    EXPECT_THAT(values_of<float>(layer, "experts.up.global_scales"), ElementsAre(FloatEq(0.1F), FloatEq(0.3F)));
    const std::string name = reciprocal ? "experts.1.up_proj.weight_global_scale" : "experts.1.up_proj.weight_scale_2";
    folder.remove(name);
    EXPECT_THAT([&] { (void)folder.load(); }, refused_with(name + " is missing"));
  }
}

TEST(Load, ModelOptsTransposedNvfp4WithOneGlobalScaleForAll) {
  Folder folder("qwen3_moe", 2, 32, 16);
  for (const auto& [name, rows, columns] : {std::tuple("gate_up_proj", 32, 32), std::tuple("down_proj", 32, 16)}) {
    const std::string start = std::string("experts.") + name;
    folder.put(start, Dtype::kU8, {2, columns / 2, rows}, own_index);
    folder.put(start + "_weight_scale", Dtype::kE4M3, {2, columns / 16, rows}, own_index);
    folder.put(start + "_weight_scale_2", Dtype::kF32, {}, bits_of(0.5F));
    folder.put(start + "_input_scale", Dtype::kF32, {});
  }
  const LayerHandle layer = folder.load();
  EXPECT_EQ(values_of<uint8_t>(layer, "experts.up.weights"),
            grid<uint8_t>(2, 16, 16, [](int e, int n, int k) { return e * 512 + k * 32 + 16 + n; }));
  EXPECT_EQ(values_of<uint8_t>(layer, "experts.up.scales"),
            grid<uint8_t>(2, 16, 2, [](int e, int n, int k) { return e * 64 + k * 32 + 16 + n; }));
  EXPECT_THAT(values_of<float>(layer, "experts.up.global_scales"), ElementsAre(0.5F, 0.5F));
}

void put_gptq(Folder& folder, uint32_t zeros) {
  folder.put_experts([&](const std::string& name, int64_t rows, int64_t columns) {
    folder.put(name + ".qweight", Dtype::kI32, {columns / 8, rows}, 0x76543210U);
    folder.put(name + ".qzeros", Dtype::kI32, {columns / 32, rows / 8}, zeros);
    folder.put(name + ".scales", Dtype::kF16, {columns / 32, rows}, float_to_f16(2));
    folder.put(name + ".g_idx", Dtype::kI32, {columns}, [](int64_t k) { return own_index(k / 32); });
  });
}

std::string gptq_config(const std::string& more) {
  return R"("quantization_config":{"quant_method":"gptq","bits":4,"group_size":32)" + more + "}";
}

TEST(Load, GptqZeroPointsInBothLayouts) {
  Folder first("qwen3_moe", 1, 64, 32, gptq_config(R"(,"sym":false)"));
  put_gptq(first, 0xf9876540U - 0x11111111U);
  EXPECT_THAT(values_of<uint32_t>(first.load(), "experts.up.zero_points"), Each(0xf9876540U));
  Folder second("qwen3_moe", 1, 64, 32, gptq_config(R"(,"sym":false,"checkpoint_format":"gptq_v2")"));
  put_gptq(second, 0xf9876540U);
  EXPECT_THAT(values_of<uint32_t>(second.load(), "experts.up.zero_points"), Each(0xf9876540U));
}

TEST(Load, GptqThatIsNotWhatItsConfigSaysIsRefused) {
  Folder folder("qwen3_moe", 1, 64, 32, gptq_config(""));
  put_gptq(folder, 0x88888888U);
  EXPECT_THAT([&] { (void)folder.load(); }, refused_with("zero points other than 8"));
  put_gptq(folder, 0x77777777U);
  EXPECT_EQ(wd_layer_block(folder.load().get())->experts->format, WD_FORMAT_INT4);
  folder.put("experts.0.up_proj.g_idx", Dtype::kI32, {64}, [](int64_t k) { return own_index(k % 3); });
  EXPECT_THAT([&] { (void)folder.load(); }, refused_with("puts column 2 in group 2 of 2"));
}

TEST(Load, GptqWithNoConfigLoadsOnlyIfItsZeroPointsShowTheLayout) {
  Folder folder("qwen3_moe", 1, 64, 32);
  for (const uint32_t zeros : {0x77777777U, 0x88888888U}) {
    put_gptq(folder, zeros);
    EXPECT_EQ(wd_layer_block(folder.load().get())->experts->format, WD_FORMAT_INT4);
  }
  put_gptq(folder, 0x77777767U);
  EXPECT_THAT([&] { (void)folder.load(); }, refused_with("no GPTQ quantization_config"));
}

TEST(Load, AQuantisedRouterIsWidenedAndKeepsItsBias) {
  Folder folder("qwen3_moe", 8, 32, 8);
  put_bf16_experts(folder);
  folder.put("gate.weight", Dtype::kE5M2, {8, 32}, 0x3e);  // 1.5
  folder.put("gate.weight_scale", Dtype::kF32, {}, bits_of(2));
  folder.put("gate.bias", Dtype::kF16, {8}, float_to_f16(5));
  const LayerHandle layer = folder.load();
  EXPECT_THAT(values_of<uint16_t>(layer, "router.weights"), Each(float_to_bf16(3)));
  EXPECT_THAT(values_of<float>(layer, "router.logit_bias"), Each(5));
  EXPECT_STREQ(wd_layer_notices(layer.get()), "layer 0's router is quantised, and is widened to BF16: 0.5 kB\n");
}

TEST(Load, ScalesOfDifferentTypesNeedNoWidening) {
  Folder folder("qwen3_moe", 2, 32, 16);
  folder.put_experts([&](const std::string& name, int64_t rows, int64_t columns) {
    const bool first = name.starts_with("experts.0");
    folder.put(name + ".weight", Dtype::kE4M3, {rows, columns});
    folder.put(name + ".weight_scale", first ? Dtype::kF16 : Dtype::kF32, {rows}, first ? float_to_f16(3) : bits_of(3));
  });
  EXPECT_THAT(values_of<float>(folder.load(), "experts.up.scales"), Each(3));
}

TEST(Load, AMethodThatIsNotKnownIsBlamedOnlyIfItsTensorsFail) {
  Folder folder("qwen3_moe", 1, 32, 16, R"("quantization_config":{"quant_method":"bitsandbytes"})");
  put_bf16_experts(folder);
  EXPECT_STREQ(wd_layer_notices(folder.load().get()), "");
  folder.put("experts.0.gate_proj.weight", Dtype::kU8, {256, 1});
  EXPECT_THAT([&] { (void)folder.load(); }, refused_with(R"(quant_method is "bitsandbytes"; its layout is not known)"));
}

std::vector<float> matrix_of(const Folder& folder, const std::string& name) {
  wd_layer* loaded = nullptr;
  succeed(wd_matrix_load(folder.open().get(), ("model.layers.0.mlp." + name).c_str(), &loaded));
  std::vector<float> values;
  for (const uint16_t code : values_of<uint16_t>({loaded, wd_layer_free}, "weights"))
    values.push_back(bf16_to_float(code));
  return values;
}

TEST(Load, AnyMatrixDequantisesFromItsTensorsAlone) {
  Folder folder("qwen3_moe", 1, 64, 32, gptq_config(""));
  put_gptq(folder, 0x77777777U);
  EXPECT_EQ(matrix_of(folder, "experts.0.up_proj"),
            grid<float>(1, 32, 64, [](int, int, int k) { return 2 * (k % 8 - 8); }));

  constexpr std::array kAwqOrder = {0, 4, 1, 5, 2, 6, 3, 7};
  folder.put("awq.qweight", Dtype::kI32, {64, 2}, 0x76543210U);
  folder.put("awq.qzeros", Dtype::kI32, {2, 2}, 0x00000010U);
  folder.put("awq.scales", Dtype::kF16, {2, 16}, float_to_f16(1));
  EXPECT_EQ(matrix_of(folder, "awq"),
            grid<float>(1, 16, 64, [&](int, int n, int) { return kAwqOrder.at(n % 8) - (n % 8 == 2 ? 1 : 0); }));

  folder.put("mx.weight_packed", Dtype::kU8, {3, 16}, 0x2f);
  folder.put("mx.weight_scale", Dtype::kU8, {3, 1}, 128);
  EXPECT_EQ(matrix_of(folder, "mx"), grid<float>(1, 3, 32, [](int, int, int k) { return k % 2 == 0 ? -12 : 2; }));
}

TEST(Load, GroupsOf96AreNotTakenForGroupsOf128) {
  Folder folder("qwen3_moe", 1, 8, 8);
  folder.put("odd.weight_packed", Dtype::kI32, {8, 192 / 8});
  folder.put("odd.weight_scale", Dtype::kF16, {8, 2});
  EXPECT_THAT([&] { matrix_of(folder, "odd"); }, refused_with("odd.weight_scale is F16 [8, 2]"));
}

TEST(Load, ExpertsThatDifferAreRefusedByName) {
  Folder folder("qwen3_moe", 2, 32, 16);
  put_bf16_experts(folder);
  folder.put("experts.1.up_proj.bias", Dtype::kBF16, {16});
  EXPECT_THAT([&] { (void)folder.load(); },
              refused_with("experts.1.up_proj differs from the first expert in its bias"));
  folder.remove("experts.1.up_proj.bias");
  folder.put("experts.2.up_proj.weight", Dtype::kBF16, {16, 32});
  EXPECT_THAT([&] { (void)folder.load(); }, refused_with("experts.2.up_proj.weight has no place"));
  folder.put("experts.1.up_proj.weight", Dtype::kE4M3, {16, 32});
  EXPECT_THAT([&] { (void)folder.load(); },
              refused_with("the scales of model.layers.0.mlp.experts.1.up_proj are missing"));
  folder.put("experts.1.up_proj.weight_scale", Dtype::kF32, {16});
  EXPECT_THAT([&] { (void)folder.load(); }, refused_with("experts.2.up_proj.weight has no place"));
  folder.remove("experts.2.up_proj.weight");
  EXPECT_THAT(wd_layer_notices(folder.load().get()), testing::HasSubstr("no kernel takes bf16 beside fp8-channel"));
}

TEST(Load, AMissingFusedTensorIsNamed) {
  Folder folder("qwen3_moe", 2, 32, 8);
  folder.put("experts.down_proj", Dtype::kBF16, {2, 32, 8});
  EXPECT_THAT([&] { (void)folder.load(); }, refused_with("experts.gate_up_proj is missing"));
}

TEST(Load, TheSelectionBiasKeepsAllItsBits) {
  Folder folder("glm4_moe", 256, 8, 8, R"("num_experts_per_tok":8)");
  put_bf16_experts(folder);
  folder.put("gate.e_score_correction_bias", Dtype::kF32, {256},
             [](int64_t expert) { return bits_of(6.817F + static_cast<float>(expert) * 0.246F / 255); });
  const LayerHandle layer = folder.load();
  const std::array<uint16_t, 8> x{};
  std::array<int32_t, 8> ids{};
  std::array<float, 8> weights{};
  size_t bytes = 0;
  succeed(wd_workspace_bytes(wd_layer_block(layer.get()), 1, 8, &bytes));
  std::vector<uint8_t> workspace(bytes);
  wd_context context{};
  context.size = sizeof context;
  context.workspace = workspace.data();
  context.workspace_bytes = workspace.size();
  wd_batch batch{};
  batch.size = sizeof batch;
  batch.tokens = 1;
  batch.top_k = 8;
  batch.x = x.data();
  batch.ids = ids.data();
  batch.routing_weights = weights.data();
  succeed(wd_route(&context, wd_layer_block(layer.get())->router, &batch));
  EXPECT_THAT(ids, ElementsAre(255, 254, 253, 252, 251, 250, 249, 248));
}

TEST(Load, AFileThatIsReplacedAfterItsHeaderWasReadIsRefused) {
  Folder folder("qwen3_moe", 1, 8, 8);
  (void)folder.open();
  const SafetensorsFile file(folder.path() / "model.safetensors");
  put_bf16_experts(folder);
  (void)folder.open();
  std::array<uint16_t, 8> row{};
  EXPECT_THAT([&] { read_view(whole(file.tensors().begin()->second), Dtype::kBF16, row.data()); },
              refused_with("has changed"));
}

TEST(Load, ReadsFarIntoATensorOfManyGigabytes) {
  constexpr int64_t kBytes = int64_t{5} << 30;
  const Folder folder("qwen3_moe", 1, 8, 8);
  const std::string header = fmt::format(R"({{"t":{{"dtype":"U8","shape":[{0}],"data_offsets":[0,{0}]}}}})", kBytes);
  const uint64_t length = header.size();
  std::ofstream stream(folder.path() / "holes", std::ios::binary);
  stream.write(reinterpret_cast<const char*>(&length), sizeof length) << header;
  stream.seekp(kBytes - 2, std::ios::cur) << "ab" << std::flush;

  const SafetensorsFile file(folder.path() / "holes");
  std::array<char, 4> corners{};
  read_view({.tensor = &file.get("t"), .rows = 2, .columns = 2, .row_stride = kBytes - 2}, Dtype::kU8, corners.data());
  EXPECT_THAT(corners, ElementsAre(0, 0, 'a', 'b'));
}

TEST(CheckpointAbi, DescribesAModelAndNamesItsTensors) {
  Folder folder("qwen3_moe", 1, 32, 16, R"("num_hidden_layers":3,"mlp_only_layers":[1])");
  put_bf16_experts(folder);
  const ModelHandle model = folder.open();
  wd_model_info info{};
  EXPECT_EQ(wd_model_describe(model.get(), &info), WD_INVALID_ARGUMENT);
  info.size = sizeof info;
  succeed(wd_model_describe(model.get(), &info));
  EXPECT_STREQ(info.family, "Qwen3-MoE");
  EXPECT_THAT(std::vector(info.moe_layers, info.moe_layers + info.num_moe_layers), ElementsAre(0, 2));

  const wd_block* block = nullptr;
  EXPECT_THAT([&] { succeed(wd_model_block(model.get(), 1, &block)); }, refused_with("layer 1 is dense"));
  succeed(wd_model_block(model.get(), 2, &block));
  EXPECT_EQ(block->experts->intermediate, 16);
  size_t count = 0;
  EXPECT_EQ(wd_workspace_bytes(block, 1, info.top_k, &count), WD_OK);

  const char* const* names = nullptr;
  succeed(wd_model_tensor_names(model.get(), 0, &names, &count));
  ASSERT_EQ(count, 4U);
  EXPECT_STREQ(names[3], "model.layers.0.mlp.gate.weight");
  EXPECT_EQ(wd_model_tensor_names(model.get(), 2, &names, &count), WD_BAD_FILE);
}

TEST(CheckpointAbi, RefusesNullsAndAModelWithoutTensors) {
  wd_model* model = nullptr;
  wd_layer* layer = nullptr;
  EXPECT_EQ(wd_model_open(nullptr, &model), WD_INVALID_ARGUMENT);
  EXPECT_EQ(wd_model_from_config("{}", nullptr), WD_INVALID_ARGUMENT);
  EXPECT_EQ(wd_model_from_config(R"({"model_type":"bert"})", &model), WD_UNSUPPORTED);
  EXPECT_EQ(wd_layer_load(nullptr, 0, &layer), WD_INVALID_ARGUMENT);
  EXPECT_EQ(wd_layer_block(nullptr), nullptr);
  succeed(wd_model_from_config(read_file(WD_SEEDS "/config.json", 4096).c_str(), &model));
  EXPECT_THAT([&] { succeed(wd_layer_load(model, 1, &layer)); }, refused_with("has no tensors"));
  wd_model_free(model);
}

}  // namespace
}  // namespace wd::checkpoint
