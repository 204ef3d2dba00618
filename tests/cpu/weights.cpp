#include "cpu/weights.h"

#include <algorithm>
#include <random>
#include <stdexcept>

namespace wd::cpu_test {

void succeed(wd_status status) {
  if (status != WD_OK) throw std::runtime_error(wd_last_error());
}

wd_context cpu_context(int threads, const char* tuning) {
  auto context = sized<wd_context>();
  context.threads = threads;
  context.tuning = tuning;
  return context;
}

wd_dense dense_view(const Bf16s& values) {
  auto dense = sized<wd_dense>();
  dense.data = const_cast<uint16_t*>(values.data());
  return dense;
}

Bf16s random_bf16(size_t count, uint32_t seed, float deviation) {
  std::mt19937 engine(seed);
  std::normal_distribution<float> normal(0, deviation);
  Bf16s values(count);
  for (size_t i = 0; i < count; ++i) values[i] = float_to_bf16(normal(engine) * static_cast<float>(1 + i / 24 % 5) / 3);
  return values;
}

Bf16s to_bf16(const std::vector<float>& values) {
  Bf16s codes(values.size());
  std::ranges::transform(values, codes.begin(), float_to_bf16);
  return codes;
}

Weights::Weights(wd_format format, int experts, int rows, int columns, const WeightsOptions& options)
    : shape{sizeof shape, experts, rows, columns, format, options.group_size, options.is_down ? 1 : 0},
      chosen(options) {
  const FormatInfo& info = format_info(format);
  auto layout = sized<wd_layout>();
  succeed(wd_quantized_layout(&shape, options.scale_dtype, &layout));
  codes.resize(layout.weight_bytes);
  global_scales.resize(layout.global_scale_bytes / sizeof(float), 1);
  // A shard's grid is that of a matrix that starts where the shard's first block does.
  wd_matrices grid = shape;
  if (options.is_down) {
    grid.columns += options.shard_offset % block_columns(info, options.group_size);
  } else {
    grid.rows += options.shard_offset % info.block_rows;
  }
  succeed(wd_quantized_layout(&grid, options.scale_dtype, &layout));
  scales.resize(layout.scale_bytes);
  zero_points.resize(layout.zero_point_bytes);
}

size_t Weights::count() const { return static_cast<size_t>(shape.num_experts) * shape.rows * shape.columns; }

wd_projection Weights::projection() const {
  auto view = sized<wd_projection>();
  view.weights = codes.data();
  view.scales = scales.empty() ? nullptr : scales.data();
  view.scale_dtype = chosen.scale_dtype;
  view.shard_offset = chosen.shard_offset;
  view.zero_points = zero_points.empty() ? nullptr : zero_points.data();
  view.global_scales = global_scales.empty() ? nullptr : global_scales.data();
  return view;
}

Matrix Weights::matrix() const {
  const wd_projection view = projection();
  const NeuronAxis axis = chosen.is_down ? NeuronAxis::kColumns : NeuronAxis::kRows;
  return checked_matrix(&view, {format_info(shape.format), shape.group_size, shape.rows, shape.columns, axis},
                        "weights");
}

std::vector<double> Weights::values() const {
  const Matrix view = matrix();
  std::vector<double> all(count());
  with_codec(static_cast<wd_format>(shape.format), [&]<class Codec>(Codec) {
    for (int i = 0; i < static_cast<int>(all.size()); ++i) {
      all[i] = weight_at<Codec>(view, i / view.columns / view.rows, i / view.columns % view.rows, i % view.columns);
    }
  });
  return all;
}

Weights& Weights::quantize(const Bf16s& source, int threads) {
  if (source.size() != count()) throw std::logic_error("the source has the wrong size");
  const wd_context context = cpu_context(threads);
  const wd_dense dense = dense_view(source);
  const wd_projection target = projection();
  succeed(wd_quantize(&context, &shape, &dense, &target));
  return *this;
}

Bf16s Weights::dequantize(const char* tuning) const {
  Bf16s target(count());
  const wd_context context = cpu_context(0, tuning);
  const wd_dense dense = dense_view(target);
  const wd_projection source = projection();
  succeed(wd_dequantize(&context, &shape, &source, 0, shape.num_experts, &dense));
  return target;
}

Weights every_code(wd_format format, int scale_dtype) {
  constexpr int kColumns = 264;  // whole vector steps, and a tail
  Weights weights(format, 1, 256, kColumns, {.scale_dtype = scale_dtype});
  const size_t row_bytes = weights.codes.size() / 256;
  for (size_t i = 0; i < weights.codes.size(); ++i)
    weights.codes[i] = static_cast<uint8_t>(i / row_bytes + i % row_bytes);
  const size_t row_scales = std::max<size_t>(1, weights.scales.size() / 256);
  for (size_t i = 0; i < weights.scales.size(); ++i) weights.scales[i] = static_cast<uint8_t>(i / row_scales + 61);
  for (size_t i = 0; i < weights.zero_points.size(); ++i) weights.zero_points[i] = static_cast<uint8_t>(i * 7);
  return weights;
}

std::vector<wd_format> format_ids() {
  std::vector<wd_format> ids;
  for (const FormatInfo& format : all_formats()) {
    if (!format.exceptions) ids.push_back(format.id);
  }
  return ids;
}

std::string format_test_name(const testing::TestParamInfo<wd_format>& format) {
  std::string name = format_info(format.param).name;
  std::ranges::replace(name, '-', '_');
  return name;
}

std::vector<WeightsOptions> variations(wd_format format) {
  const FormatInfo& info = format_info(format);
  std::vector<WeightsOptions> options{{}, {.shard_offset = 120}, {.shard_offset = 120, .is_down = true}};
  if (info.span != 0 && info.scale_dtype == WD_DTYPE_DEFAULT) {
    options.push_back({.group_size = 32, .scale_dtype = WD_BF16});
    options.push_back({.group_size = -1, .scale_dtype = WD_F16});
    options.push_back({.group_size = 64, .scale_dtype = WD_E8M0, .shard_offset = 48, .is_down = true});
  }
  return options;
}

}  // namespace wd::cpu_test
